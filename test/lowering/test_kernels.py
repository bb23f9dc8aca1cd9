"""Whole hand-written kernels keep their registers and their schedule."""

import re

import pytest

from test.lowering.machine import EVERY_TARGET, assembled
from test.lowering.simt_writing import (
    BUFFER,
    branch,
    compile_simt,
    constant,
    emit,
    join,
    loop,
    scalar,
    vector,
    write_kernel,
)
from test.lowering.warp_kernels import SHARED_BYTES, warp_gemm
from test.lowering.warpgroup_kernels import descriptor, wait, warpgroup_attention, warpgroup_gemm, wgmma
from trilith.dialect import simt
from trilith.lowering.nvidia import ptxas

GEMMS = [
    ("sm_90a", "bf16", "mma.sync.aligned.m16n8k16", 32),
    ("sm_80", "f16", "mma.sync.aligned.m16n8k16", 32),
    ("sm_75", "f16", "mma.sync.aligned.m16n8k8", 64),
    pytest.param("gfx950", "bf16", "v_mfma_f32_16x16x32_bf16", 16, marks=pytest.mark.iree),
]


@pytest.mark.parametrize(("target", "element", "mnemonic", "count"), GEMMS)
def test_a_gemm_stays_rolled_and_in_registers(target, element, mnemonic, count):
    kernel, report = assembled(warp_gemm(target, element), target)
    assert kernel.name == "gemm"
    assert kernel.assembly.count(mnemonic) == count
    assert 64 < report.registers <= 128
    assert report.spill_bytes == 0


@pytest.mark.parametrize("write", [warpgroup_gemm, warpgroup_attention])
def test_wgmma_kernels_are_not_serialised(write):
    _, report = assembled(write(), "sm_90a")
    assert (report.spill_bytes, report.stack_bytes, report.serialised) == (0, 0, ())


def test_a_softmax_stays_ahead_of_the_wait_that_it_overlaps():
    (kernel,) = compile_simt(warpgroup_attention())
    (block,) = (block for block in re.split(r"(?m)^\$L__\w+:", kernel.assembly) if "pmevent" in block)
    before, after = block.split("pmevent")
    assert before.count("ex2.approx") == 66
    assert "wgmma.wait_group" in after and "wgmma.wait_group" not in before


@pytest.mark.parametrize(("target", "version"), [("sm_75", "6.5"), ("sm_80", "7.0"), ("sm_90a", "8.0")])
def test_ptx_asks_for_the_oldest_version_that_serves(target, version):
    (kernel,) = compile_simt(warp_gemm(target, "f16"))
    assert f".version {version}\n.target {target}\n" in kernel.assembly
    assert kernel.image == kernel.assembly.encode()


@pytest.mark.iree
def test_gfx950_gives_a_linked_code_object():
    (kernel,) = compile_simt(warp_gemm("gfx950", "f16"))
    shared_object, amdgpu, gfx950 = 3, 224, 0x4F
    assert kernel.image[:4] == b"\x7fELF"
    assert (kernel.image[16], kernel.image[18], kernel.image[48]) == (shared_object, amdgpu, gfx950)
    assert b"gemm.kd" in kernel.image
    assert f".group_segment_fixed_size: {SHARED_BYTES}" in kernel.assembly


@pytest.mark.parametrize("target", EVERY_TARGET)
def test_spills_are_reported(target):
    def hoard(buffer, steps):
        start = emit(simt.ThreadId, result=scalar("i32")).wide() * 4096
        places = [start + 16 * index for index in range(48)]
        held = join([emit(simt.Load, buffer, place, True, result=vector(4, "f32")) for place in places])
        (held,) = loop(0, steps, lambda _, held: [held * held[::-1]], [held])
        for index, place in enumerate(places):
            emit(simt.Store, held[4 * index : 4 * index + 4], buffer, place, True)

    _, report = assembled(write_kernel(hoard, target, [BUFFER, "i32"], threads=1024, shared_bytes=0), target)
    assert report.spill_bytes > 0


def test_serialised_wgmma_is_reported():
    def impatient(buffer, steps):
        def step(index, total):
            total = wgmma(descriptor(index), descriptor(index), total)
            emit(simt.WarpgroupCommit)
            return [total * 2.0]

        (total,) = wait(0, *loop(0, steps, step, [constant(1.0, vector(4, "f32"))]))
        emit(simt.Store, total, buffer, constant(0, "i64"), True)

    _, report = assembled(write_kernel(impatient, "sm_90a", [BUFFER, "i32"], threads=128, shared_bytes=0), "sm_90a")
    assert report.serialised


@pytest.mark.skipif(ptxas.find_ptxas() is None, reason="needs ptxas")
def test_ptxas_says_why_it_refuses():
    with pytest.raises(RuntimeError, match=r"(?s)ptxas failed for sm_80.*\.version"):
        ptxas.run_ptxas("nonsense", "sm_80")


def test_a_missing_ptxas_is_named(monkeypatch):
    monkeypatch.setattr(ptxas, "find_ptxas", lambda: None)
    with pytest.raises(RuntimeError, match="install nvidia-cuda-nvcc"):
        ptxas.run_ptxas("", "sm_80")


def test_a_warp_wide_instruction_is_not_copied_into_divergent_branches():
    def divergent(buffer):
        thread = emit(simt.ThreadId, result=scalar("i32"))
        leader = thread < 1
        for barrier in (0, 8):
            wait(1)
            branch(leader, lambda barrier=barrier: emit(simt.MbarrierArrive, barrier))

    (kernel,) = compile_simt(write_kernel(divergent, "sm_90a", [BUFFER], threads=128, shared_bytes=16))
    assert kernel.assembly.count("wgmma.wait_group") == 2
