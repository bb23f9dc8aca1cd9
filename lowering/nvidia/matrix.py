"""Rules for the tensor cores: mma.sync and wgmma."""

from collections.abc import Sequence

from trilith.dialect import simt
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_of
from trilith.dialect.structure import name_of, users
from trilith.lowering.llvm.kernel import KernelBuilder, Rules
from trilith.lowering.nvidia.inline_ptx import Instruction
from trilith.lowering.nvidia.overlap import finish_arithmetic

RULES = Rules()


@RULES.lowers("simt.mma")
def _mma(kernel: KernelBuilder, op: simt.Mma) -> None:
    registers, ptx = kernel.registers, Instruction(kernel)
    shape, _, element = op.instruction.partition("_")
    element, accumulators = element or str(element_of(op.a.type)), registers.scalars(op.c)
    d = ptx.writes([kernel.f32] * len(accumulators))
    a, b, c = ptx.reads(registers.words(op.a)), ptx.reads(registers.words(op.b)), ptx.reads(accumulators)
    mnemonic = f"mma.sync.aligned.{shape}.row.col.f32.{element}.{element}.f32"
    registers[op.result] = ptx.emit(f"{mnemonic} {d}, {a}, {b}, {c};")


@RULES.lowers("simt.warpgroup_mma")
def _wgmma(kernel: KernelBuilder, op: simt.WarpgroupMma) -> None:
    """The steps of one product are one statement. Else most of LLVM's time would go on handing the sums along."""
    following = next((each for each in kernel.ahead if not name_of(each).startswith(("arith.", "vector."))), None)
    kernel.deferred.append(op)
    if isinstance(following, simt.WarpgroupMma) and users(op.result) == [following] and following.c == op.result:
        return
    steps, kernel.deferred = kernel.deferred, []
    registers, ptx = kernel.registers, Instruction(kernel)
    sums = registers.scalars(steps[0].c)
    # A product that starts afresh only writes its registers, so nothing has to set them.
    afresh = kernel.known(registers.scalar(steps[0].accumulate)) == 0
    d = ptx.writes([kernel.f32] * len(sums)) if afresh else ptx.updates(sums)
    registers[op.result] = ptx.emit("\n\t".join([_wgmma_step(kernel, ptx, step, d, len(sums)) for step in steps]))


def _wgmma_step(kernel: KernelBuilder, ptx: Instruction, op: simt.WarpgroupMma, d: str, count: int) -> str:
    registers, in_registers = kernel.registers, isinstance(op.a.type, ir.VectorType)
    a = ptx.reads(registers.words(op.a)) if in_registers else ptx.read(registers.scalar(op.a))
    b = ptx.read(registers.scalar(op.b))
    always = kernel.known(accumulate := registers.scalar(op.accumulate))
    scales = [ptx.read(accumulate) if always is None else str(int(always != 0)), "1", "1"]
    transposes = [op.transpose_b] if in_registers else [op.transpose_a, op.transpose_b]
    operands = ", ".join([d, a, b, *scales, *(str(int(flag)) for flag in transposes)])
    return f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{op.element}.{op.element} {operands};"


@RULES.lowers("simt.warpgroup_fence")
def _warpgroup_fence(kernel: KernelBuilder, op: simt.WarpgroupFence) -> None:
    _pass_through(kernel, "wgmma.fence.sync.aligned;", op.values, op.fenced)


@RULES.lowers("simt.warpgroup_commit")
def _warpgroup_commit(kernel: KernelBuilder, op: simt.WarpgroupCommit) -> None:
    kernel.effect("nvvm.wgmma.commit.group.sync.aligned")


@RULES.lowers("simt.warpgroup_wait")
def _warpgroup_wait(kernel: KernelBuilder, op: simt.WarpgroupWait) -> None:
    finish_arithmetic(kernel, op)
    _pass_through(kernel, f"wgmma.wait_group.sync.aligned {op.pending};", op.values, op.ready)


def _pass_through(kernel: KernelBuilder, text: str, values: Sequence[Value], results: Sequence[Value]) -> None:
    """An instruction that claims to change `values` in place, so that LLVM moves nothing that uses them across it."""
    registers, ptx = kernel.registers, Instruction(kernel)
    groups = [registers.scalars(value) if _fills_registers(value) else registers.words(value) for value in values]
    ptx.updates([register for group in groups for register in group])
    tied = iter(ptx.emit(text))
    for result, group in zip(results, groups, strict=True):
        own = [next(tied) for _ in group]
        if _fills_registers(result):
            registers[result] = own
        else:
            registers.set_words(result, own)


def _fills_registers(value: Value) -> bool:
    return bool(element_of(value.type).width >= 32)
