"""Each op becomes the instruction that it stands for, on each target that has it, and the assembler takes it."""

import re

import pytest

from test.lowering.arithmetic_kernels import arithmetic_kernel, samples
from test.lowering.machine import EVERY_TARGET, assembled
from test.lowering.simt_writing import BUFFER, TENSOR_MAP, constant, emit, scalar, vector, write_kernel
from trilith.dialect import simt
from trilith.dialect.targets import ALL_TARGETS, TARGETS

THREADS = 256


class Writer:
    """Operands that the optimiser cannot see through, and a place for results that it must keep."""

    def __init__(self, source, result, size, tensor_map=None):
        self.source, self.result, self.size, self.tensor_map = source, result, size, tensor_map
        self.thread = emit(simt.ThreadId, result=scalar("i32"))
        self.address, self.offset, self.mask = self.thread * 16, self.thread.wide() * 16, self.thread < size
        self.kept = 0

    def load(self, count, element, mask=True):
        return emit(simt.Load, self.source, self.offset, mask, result=vector(count, element))

    def keep(self, value):
        self.kept += 1
        emit(simt.Store, value, self.result, self.offset + self.kept * 4096, self.mask)

    def give(self, kind, /, *operands, result="i32", **fields):
        self.keep(emit(kind, *operands, result=scalar(result), **fields))


def grid(w):
    w.give(simt.BlockId)
    w.give(simt.BlockCount)
    w.give(simt.Uniform, w.thread // 64)


def shuffle(mask, count=1, element="f32"):
    return lambda w: w.give(simt.ShuffleXor, w.load(count, element), mask=mask, result=f"vector<{count}x{element}>")


def warp_reduce(kind):
    return lambda w: w.give(simt.WarpReduce, w.load(2, "i32"), kind=kind, result="vector<2xi32>")


def kept_square(w):
    """Nothing else uses the product, so only the hint keeps it in the assembly."""
    value = w.load(2, "f32")
    emit(simt.ScheduleBarrier, value * value)


def atomic_add(w):
    w.give(simt.AtomicAdd, w.load(1, "i32"), w.source, w.offset + 64, w.mask, result="vector<1xi32>")


def flags(w):
    emit(simt.FlagWait, w.source, w.offset + 64, w.mask)
    emit(simt.GlobalProxyFence)
    emit(simt.Discard, w.source, w.offset + 128, w.mask)
    emit(simt.TeamBarrier, w.thread // 128 + 1, threads=128)
    emit(simt.FlagRaise, w.result, w.offset + 64, w.mask)


def grid_order(w):
    emit(simt.GridWait)
    emit(simt.LaunchDependents)
    w.keep(w.load(1, "i32"))


def through_shared(count, element):
    def body(w):
        value = w.load(count, element, w.mask)
        emit(simt.SharedStore, value, w.address, w.mask)
        emit(simt.Barrier, id=0, threads=THREADS)
        w.give(simt.SharedLoad, (w.address ^ 16) + 32, result=str(value.type))

    return body


def through_resources(count, element):
    def body(w):
        base, offset = w.size.wide(), w.address + 48
        value = emit(simt.BufferLoad, w.source, base, offset, result=vector(count, element))
        emit(simt.BufferStore, value, w.result, base, offset)

    return body


def obscured(w):
    """The difference is zero, which LLVM must not find out."""
    number = w.load(1, "i32")
    w.keep(emit(simt.ShuffleXor, number, mask=0, result=number.type) - number)


def warp_barrier(w):
    emit(simt.SharedStore, w.thread, w.address, True)
    emit(simt.WarpBarrier)
    w.give(simt.SharedLoad, w.address ^ 16)


def named_barrier(w):
    emit(simt.Barrier, id=3, threads=128)


def matrix_load(instruction, count):
    def body(w):
        emit(simt.SharedStore, w.thread, w.address, True)
        w.give(simt.MatrixLoad, w.address + 64, instruction=instruction, result=f"vector<{count}xf16>")

    return body


def matrix_store(instruction, count):
    return lambda w: emit(simt.MatrixStore, w.load(count, "bf16"), w.address + 64, instruction=instruction)


def mma(instruction, element, a, b, c=4):
    def body(w):
        operands = w.load(a, element), w.load(b, element), w.load(4, "f32")[[0, 1, 2, 3] * (c // 4)]
        w.keep(emit(simt.Mma, *operands, instruction=instruction, result=vector(c, "f32"))[-4:])

    return body


def async_copy(w):
    emit(simt.AsyncCopy, w.address + 256, w.source, w.offset + 512, w.mask)
    emit(simt.AsyncCommit)
    emit(simt.AsyncWait, pending=2)


def load_to_shared(w):
    emit(simt.LoadToShared, w.size * 1024, w.source, w.size.wide(), w.address)
    emit(simt.LoadWait, pending=37)
    w.give(simt.SharedLoad, w.address)


def sized_loads(w):
    for immediate in (0, 1024):
        emit(simt.SizedLoadToShared, 0, w.source, w.size.wide(), w.address, w.size, immediate=immediate)
    emit(simt.LoadWait, pending=0)
    w.give(simt.SharedLoad, w.address)


def vote(w):
    emit(simt.SetPriority, level=2)
    w.keep(emit(simt.Vote, w.mask, result=scalar("i1")).cast("extui", "i32"))


def partners_sum(w):
    value = w.load(1, "f32")
    w.keep(value + emit(simt.ShuffleXor, value, mask=16, result=value.type))


def gather_to_shared(w):
    emit(simt.GatherToShared, w.size * 1024, w.source, w.offset, w.mask)
    emit(simt.LoadWait, pending=37)
    w.give(simt.SharedLoad, w.address)


def reread(w):
    before = emit(simt.SharedLoad, w.address, result=scalar("i32"))
    emit(simt.Barrier, id=0, threads=THREADS)
    emit(simt.LoadToShared, 0, w.source, w.size.wide(), w.address)
    emit(simt.LoadWait, pending=0)
    w.keep(emit(simt.SharedLoad, w.address, result=scalar("i32")) + before)


def tensor_copy(rank):
    return lambda w: emit(simt.TensorCopy, 1024, w.tensor_map, 8, [w.size] * rank)


def mbarrier(w):
    emit(simt.MbarrierInit, 8, count=129)
    emit(simt.MbarrierInitFence)
    emit(simt.ProxyFence)
    emit(simt.MbarrierExpect, 8, bytes=4096)
    emit(simt.MbarrierArrive, 8)
    emit(simt.MbarrierWait, 8, w.size)
    emit(simt.MbarrierWait, 8, 1)


def roles(w):
    emit(simt.SetRegisters, count=24, increase=False)
    w.keep(emit(simt.Elect, result=scalar("i1")).cast("extui", "i32"))


def wgmma(width, element, in_registers=False, transpose_a=False, transpose_b=False):
    def body(w):
        descriptor = emit(simt.SharedAddress, w.size, result=scalar("i32")).wide()
        held = [w.load(8, element) if in_registers else descriptor, constant(1.0, vector(width // 2, "f32"))]
        a, c = emit(simt.WarpgroupFence, held, fenced=[value.type for value in held])
        fields = {"element": scalar(element), "transpose_a": transpose_a, "transpose_b": transpose_b}
        product = emit(simt.WarpgroupMma, a, descriptor, c, w.size < 7, **fields, result=c.type)
        emit(simt.WarpgroupCommit)
        (product,) = emit(simt.WarpgroupWait, [product], pending=0, ready=[c.type])
        w.keep(product[-4:])

    return body


def _nvidia_cases(target):
    yield "grid", grid, ["%tid.x", "%ctaid.x", "%nctaid.x", "shfl.sync.idx"]
    yield "keep", kept_square, [r"mul(\.rn)?\.f32"]
    for mask, count, element in ((1, 1, "f32"), (16, 2, "f16"), (31, 1, "i64"), (4, 1, "i8")):
        yield f"shuffle-{mask}", shuffle(mask, count, element), [rf"shfl.sync.bfly.b32\s+%\w+, %\w+, {mask}, 31, -1"]
    accesses = {"u8": (1, "i8"), "u16": (1, "f16"), "b32": (4, "i8"), "v2.b32": (1, "i64"), "v4.b32": (8, "f16")}
    for access, shape in accesses.items():
        masked = [rf"@%p\d+ {name}.{access}" for name in ("ld.global.nc", "st.shared", "st.global")]
        yield access, through_shared(*shape), [*masked, r"bar.sync\s+0;", rf"ld.shared.{access} .*\+32\]"]
    # The buffer is written, so its load must not be the non-coherent one.
    yield "atomic", atomic_add, ["ld.global.b32", r"@%p\d+ atom.relaxed.gpu.global.add.s32 .*\+64\]"]
    if target.warp_reductions:
        for kind, name in {"sum": "add", "max": "max", "min": "min"}.items():
            yield f"reduce-{kind}", warp_reduce(kind), [rf"(?s)(redux.sync.{name}.s32 %\w+, %\w+, -1;.*){{2}}"]
    yield "warp-barrier", warp_barrier, ["bar.warp.sync"]
    yield "named-barrier", named_barrier, [r"bar.sync\s+3, 128;"]
    for write, names in ((matrix_load, target.matrix_loads), (matrix_store, target.matrix_stores)):
        for name in names:
            mnemonic = name.replace("matrix", "matrix.sync.aligned.m8n8")
            yield name, write(name, 2 * int(name.split(".")[1][1])), [rf"{mnemonic}.shared.b16 .*\+64\]"]
    for element in target.half_types:
        for shape in {"m16n8k8", target.warp_mma}:
            body = mma(shape, element, *((4, 2) if shape == "m16n8k8" else (8, 4)))
            yield f"{shape}-{element}", body, [f"mma.sync.aligned.{shape}.row.col.f32.{element}.{element}.f32"]
    if target.f32_mma:
        yield "tf32", mma(target.f32_mma, "f32", 4, 2), ["mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"]
    if target.transport != "registers":
        copy = r"cp.async.cg.shared.global \[%\w+\+256\], \[%\w+\+512\], 16, %r"
        yield "async-copy", async_copy, [copy, "cp.async.commit_group", r"cp.async.wait_group\s+2;"]


def _hopper_cases():
    waiting = r"@%p\d+ ld.acquire.gpu.global.b32 flag, \[%rd\d+\+64\]; setp.eq.b32 low, flag, 0; @low bra retry"
    others = ["fence.proxy.async.global;", r"@%p\d+ discard.global.L2 .*\+128\], 128;", r"bar.sync %r\d+, 128;"]
    yield "flags", flags, [waiting, *others, r"@%p\d+ st.release.gpu.global.b32 .*\+64\], 1;"]
    for rank in range(1, 6):
        yield f"tensor-copy-{rank}", tensor_copy(rank), [f"cp.async.bulk.tensor.{rank}d", "cvta.param"]
    fences = ["fence.mbarrier_init", "fence.proxy.async"]
    yield "mbarrier", mbarrier, [*fences, "init.*, 129;", "expect_tx.*, 4096;", "arrive.shared", "try_wait.parity"]
    # The kernel does not write the buffer, but ptxas may move a non-coherent load above the wait.
    yield "grid-order", grid_order, [r"(?s)griddepcontrol.wait;.*griddepcontrol.launch_dependents;.*ld.global.b32"]
    yield "roles", roles, [r"setmaxnreg.dec.sync.aligned.u32\s+24;", "elect.sync"]
    group = ["wgmma.fence", "wgmma.commit_group", "wgmma.wait_group"]
    yield "wgmma", wgmma(8, "f16", transpose_a=True), [*group, r"m64n8k16.f32.f16.f16 .*, %p\d+, 1, 1, 1, 0;"]
    from_registers = wgmma(200, "bf16", in_registers=True, transpose_b=True)
    yield "wgmma-registers", from_registers, [r"m64n200k16.f32.bf16.bf16 \{.*\}, \{.*\}, %rd\d+, %p\d+, 1, 1, 1;"]


def _amd_cases():
    yield "grid", grid, ["v_readfirstlane_b32", "amdhsa_user_sgpr_dispatch_ptr 1"]
    yield "keep", kept_square, ["v_(pk_)?mul_f32"]
    yield "shuffle-0", obscured, ["v_sub_u32"]
    exchanges = {
        1: [r"quad_perm:\[1,0,3,2\]"],
        2: [r"quad_perm:\[2,3,0,1\]"],
        3: [r"quad_perm:\[3,2,1,0\]"],
        4: [r"swizzle\(SWAP,4\)"],
        7: ["row_half_mirror"],
        8: ["row_ror:8"],
        15: ["row_mirror"],
        16: ["v_permlane16_swap"],
        32: ["v_permlane32_swap"],
        49: ["v_permlane32_swap", "v_permlane16_swap", "quad_perm"],
    }
    for mask, patterns in exchanges.items():
        yield f"shuffle-{mask}", shuffle(mask), patterns
    for size, shape in {8: (1, "i8"), 16: (1, "bf16"), 32: (4, "i8"), 64: (1, "i64"), 128: (8, "f16")}.items():
        patterns = ["global_load", f"ds_write_b{size}", "s_barrier", f"ds_read_[ub]{size} .*offset:32", "global_store"]
        yield f"b{size}", through_shared(*shape), patterns
        name = {8: "byte", 16: "short", 32: "dword", 64: "dwordx2", 128: "dwordx4"}[size]
        accesses = rf"(?s)buffer_load_u?{name} [^\n]*offset:48((?!s_cbranch).)*buffer_store_{name} [^\n]*offset:48"
        yield f"buffer-b{size}", through_resources(*shape), [accesses]
    yield "warp-barrier", warp_barrier, [r"(?s)ds_write_b32((?!s_barrier).)*ds_read_b32"]
    yield "atomic", atomic_add, ["global_atomic_add .*offset:64 sc0"]
    yield "transposed-load", matrix_load("ds_read_b64_tr_b16", 4), ["ds_read_b64_tr_b16 .*offset:64"]
    for element in ("f16", "bf16"):
        yield f"mfma-{element}", mma("mfma_16x16x32", element, 8, 8), [f"v_mfma_f32_16x16x32_{element}"]
        yield f"wide-mfma-{element}", mma("mfma_32x32x16", element, 8, 8, 16), [f"v_mfma_f32_32x32x16_{element}"]
    yield "mfma-f32", mma("mfma_16x16x4", "f32", 1, 1), ["v_mfma_f32_16x16x4_f32"]
    # LLVM must add no wait of its own between the counted one and the read.
    counted = r"(?s)buffer_load_dwordx4 [^\n]* lds.*vmcnt\(37\)((?!vmcnt).)*ds_read_b32"
    yield "direct-load", load_to_shared, [counted]
    yield "sized-loads", sized_loads, [r"offen lds((?!m0)[\s\S])*offen offset:1024 lds"]
    yield "vote", vote, ["s_setprio 2", r"s_cmp_(lg|eq)_u64"]
    yield (
        "partners-sum",
        partners_sum,
        [r"v_permlane16_swap_b32\w* (v\d+), (v\d+)[\s\S]*v_add_f32\w* v\d+, (\1, \2|\2, \1)"],
    )
    counted = r"(?s)zeros.*global_load_lds_dwordx4.*vmcnt\(37\)((?!vmcnt).)*ds_read_b32"
    yield "direct-gather", gather_to_shared, [counted]
    # The two are declared not to alias, so only the wait keeps LLVM from reusing the first read.
    yield "reread", reread, [r"(?s)ds_read_b32.*s_barrier.* lds.*vmcnt\(0\).*ds_read_b32"]


def _portable_cases():
    for mask in (1, 4, 49):
        yield f"shuffle-{mask}", shuffle(mask), ["ds_bpermute_b32"]
    for element in ("i8", "bf16"):
        yield element, through_shared(1, element), ["global_load_dword "]


def _cases():
    for name, target in ALL_TARGETS.items():
        amd_cases = _portable_cases if target.portable else _amd_cases
        cases = [*amd_cases()] if target.vendor == "amd" else [*_nvidia_cases(target)]
        cases += _hopper_cases() if target.warpgroup_mma else []
        marks = [pytest.mark.iree] if target.vendor == "amd" else []
        for label, body, patterns in sorted(cases, key=lambda case: case[0]):
            yield pytest.param(name, body, patterns, id=f"{name}-{label}", marks=marks)


def _source(target, body):
    def kernel(*arguments):
        body(Writer(*arguments))

    arguments = [BUFFER, BUFFER, "i32", *([TENSOR_MAP] if ALL_TARGETS[target].transport == "tma" else [])]
    return write_kernel(kernel, target, arguments, threads=THREADS, shared_bytes=8192)


@pytest.mark.parametrize(("target", "body", "patterns"), list(_cases()))
def test_an_op_becomes_its_instruction(target, body, patterns):
    kernel, report = assembled(_source(target, body), target)
    assert [pattern for pattern in patterns if not re.search(pattern, kernel.assembly)] == [], kernel.assembly
    assert report.spill_bytes == 0


def test_the_cases_cover_every_simt_op():
    written = {name for case in _cases() for name in re.findall(r'"(simt\.\w+)"', _source(*case.values[:2]))}
    assert written == {op.OPERATION_NAME for op in simt.Simt.operations}


@pytest.mark.parametrize("target", EVERY_TARGET)
def test_arithmetic_compiles_on_every_type(target):
    chosen = list(samples(TARGETS[target].half_types))
    computing = {name for name in simt.UPSTREAM_OPS if name.startswith(("arith.", "math."))} - {"arith.constant"}
    assert {sample.name for sample in chosen} == computing
    kernel, _ = assembled(arithmetic_kernel(target, chosen), target)
    special = ("v_exp_f32", "v_log_f32") if target == "gfx950" else ("ex2.approx.ftz.f32", "lg2.approx.ftz.f32")
    assert all(mnemonic in kernel.assembly for mnemonic in special)
