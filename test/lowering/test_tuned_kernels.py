"""At the headline shapes, the machine code of every kernel on every target has none of the faults that cost speed."""

import re
from itertools import cycle, product
from math import prod

import numpy as np
import pytest

import trilith
from test.lowering.amd_assembly import prefetching_loops, usual_steps
from test.lowering.headline import WORKLOADS, programs
from test.lowering.machine_faults import (
    MATRIX_INSTRUCTIONS,
    SHARED_KB,
    faults_of,
    faults_of_kernel,
    needs_assembler,
    needs_ptxas,
    plain_name,
    ptxas_report,
)
from test.lowering.small_kernels import write
from trilith._tools.explain.chips import chip_for, occupancy
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.layout import SharedLayout, bits_of
from trilith.dialect.parsing import parse_verified
from trilith.dialect.plan import Reshape
from trilith.dialect.structure import ops_of, producer, target_of, users, walk
from trilith.language.arithmetic import Variable, loop
from trilith.language.tiles import Multiplier, Ring, full, schedule_barrier
from trilith.lowering.host import Workgroup

pytestmark = pytest.mark.slow

WITHOUT_PRODUCTS = (
    "nsa_layer_inputs",
    "kda_convolution",
    "kda_decoding",
    "kda_drafts",
    "kda_norm",
)
TOO_MANY = "spilled bytes too many"
WITH_WGMMA = ("nsa_prefill", "nsa_training", "kda_training", "gdn_training", "markov", "speculation")

# What gfx950's schedules count on, by kernel: the shape of its MFMA, and the most that a step of a main loop may have
# of instructions for each MFMA and of full LDS drains. A step is counted with no mask and no rescaling.
MI350_PLANS = {
    **dict.fromkeys(("nsa_ranked", "nsa_local", "nsa_compressed_dq", "nsa_window_dq"), ("32x32x16", 10, 4)),
    **dict.fromkeys(("nsa_selected", "nsa_selected_dq"), ("16x16x32", 10, 5)),
    **dict.fromkeys(("nsa_compressed_dkv", "nsa_window_dkv"), ("16x16x32", 10, 3)),
    "nsa_selected_dkv": ("16x16x32", 10, 7),
}
MI350_WAVES = 8  # in a CU, which is two on each SIMD


def rows():
    """NSA's training starts with the kernels of its prefill, and stores more. Only Hopper's are checked both ways."""
    for workload, target in product(WORKLOADS, SHARED_KB):
        if workload != "nsa_prefill" or target == "sm_90a":
            yield pytest.param(target, workload, marks=needs_assembler(target))


def departures_from_plan(kernel, code, shape, instructions, drains):
    found = occupancy(chip_for("gfx950"), kernel.all_warps * 64, code.registers, code.shared_bytes).warps
    others = set(re.findall(r"v_mfma_f32_(\d+x\d+x\d+)", code.assembly)) - {shape}
    loops = "\n".join(prefetching_loops(code.assembly))
    # Only a softmax reduces along its rows, so any other exchange would stand between two chained products.
    exchanges = (
        re.findall(r"_dpp|v_permlane|ds_swizzle|ds_bpermute", loops) if code.name.endswith(("_dq", "_dkv")) else []
    )
    # The loop that ranks blocks has one product, and mostly sorts.
    steps = [step for step in usual_steps(code.assembly) if "ds_read_b64_tr_b16" in step]
    return {
        "instructions too many": sum(
            max(len(step.splitlines()) - instructions * step.count("v_mfma"), 0) for step in steps
        ),
        "full LDS drains too many": sum(max(step.count("lgkmcnt(0)") - drains, 0) for step in steps),
        "other shapes of MFMA": len(others),
        "waves too few": max(MI350_WAVES - found, 0),
        "no loop with direct loads and transposed reads": int("ds_read_b64_tr_b16" not in loops),
        "exchanges between lanes": len(exchanges),
    }


def faults_and_departures(kernel, code):
    plan = MI350_PLANS.get(plain_name(code)) if target_of(kernel).name == "gfx950" else None
    return faults_of_kernel(kernel, code) | (departures_from_plan(kernel, code, *plan) if plan else {})


@pytest.mark.parametrize(("target", "workload"), list(rows()))
def test_no_kernel_has_a_fault(workload, target):
    compiled = programs(workload, target)
    assembly = "".join(kernel.assembly for program in compiled for kernel in program.kernels)
    assert any(each in assembly for each in MATRIX_INSTRUCTIONS.values()) == (workload not in WITHOUT_PRODUCTS)
    assert "wgmma.mma_async" in assembly or target != "sm_90a" or workload not in WITH_WGMMA
    assert [faults for program in compiled if (faults := faults_of(program, measure=faults_and_departures))] == []


@needs_ptxas
def test_later_gpus_take_the_ptx_of_sm_80():
    """Each kernel is assembled for one of them, in turn."""
    compiled = (program for name in WORKLOADS if name != "nsa_prefill" for program in programs(name, "sm_80"))
    kernels = (kernel for program in compiled for kernel in program.kernels)
    pairs = zip(kernels, cycle(("sm_86", "sm_89", "sm_100", "sm_103", "sm_120")))
    assert [(kernel.name, chip) for kernel, chip in pairs if ptxas_report(kernel.assembly, chip).spill_bytes] == []


@pytest.mark.iree
def test_the_faults_of_a_bad_kernel_are_found(monkeypatch, tmp_path):
    def body(item, result, source):
        ring, total = Ring(1, (32, 64), source.element), Variable(full((32, 32), 0.0))
        with loop(0, source.size(0), 32, carry=[total]) as row:
            ring.fill(source.box([row, 0], [32, 64]))  # With one slot and one ring, nothing is left in flight.
            rows = ring.consume()
            total.set(Multiplier("mfma_16x16x32")(rows, rows.T, total).wait())
            ring.release()
        result.box([0, 0], [32, 32]).store(Multiplier("fma")(total, total).wait())

    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(SharedLayout, "swizzled", lambda shape, width: SharedLayout(shape, bits_of(prod(shape) - 1)))
    monkeypatch.setattr("trilith.passes.tile.infer_layouts.fit_swizzles", lambda kernel: None)
    arrays = np.zeros((32, 32), np.float32), np.zeros((32, 64), np.float16)
    faults = faults_of(trilith.compile(write(body, "gfx950", arrays, Workgroup(1), 1)))
    assert set(faults) == {"body: loops that drain their prefetch", "body: scalar products", "body: bank conflicts"}


@needs_ptxas
@pytest.mark.parametrize(
    ("rows", "steps", "kinds"),
    [(64, 1, []), (128, 1, [TOO_MANY]), (64, None, ["spills in a main loop", TOO_MANY])],
)
def test_a_spill_counts_if_it_is_large_or_in_a_loop(rows, steps, kinds):
    """With so many workgroups resident, a thread has 64 registers."""

    def body(item, result, source):
        with loop(0, steps or source.size(0), carry=[total := Variable(full((rows, 128), 0.0))]) as row:
            total.set(total + source.box([row, 0], [rows, 128]).load())
            schedule_barrier(total)
        result.box([0, 0], [rows, 128]).store(total)

    array = np.zeros((rows, 128), np.float32)
    program = trilith.compile(write(body, "sm_80", [array, array], Workgroup(4, resident=8), 1))
    assert program.kernels[0].spill_bytes > 0
    assert list(faults_of(program)) == [f"body: {kind}" for kind in kinds]


def test_selection_waits_before_it_touches_what_the_scan_writes():
    """The emulator runs one launch at a time, and so cannot see this."""

    def accesses(launch, kinds):
        """Of each access in order, the host's buffer; and None for each wait."""
        given = dict(zip(launch.callee().block.arguments, launch.arguments, strict=True))
        for op in walk(launch.callee()):
            if isinstance(op, tile.AwaitPrevious):
                yield None
            elif isinstance(op, tile.View | tile.Gather) and any(isinstance(user, kinds) for user in users(op.result)):
                source = producer(given[op.buffer])
                yield source.source if isinstance(source, Reshape) else given[op.buffer]

    with mlir_context():
        module = parse_verified(programs("nsa_decoding", "sm_90a")[-1].ir("tile"))
        scan, select, _ = ops_of(module, tile.Launch)
        written, touched = set(accesses(scan, tile.Store)), list(accesses(select, object))
        wait = next(place for place, buffer in enumerate(touched) if buffer is None)
        assert not written.intersection(touched[:wait])
        assert len(written.intersection(touched[wait + 1 :])) == 2  # the logits, and their log-sum-exp
