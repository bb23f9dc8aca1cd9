"""Rules for a thread's place in the grid, its exchanges with other lanes, and the special functions."""

from trilith.dialect import simt
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_of
from trilith.dialect.structure import constant_of, name_of
from trilith.lowering.llvm.arithmetic import float_op, map_scalars
from trilith.lowering.llvm.builder import Builder, attribute, integer_attribute
from trilith.lowering.llvm.kernel import KernelBuilder, Rules
from trilith.lowering.nvidia.inline_ptx import Instruction
from trilith.lowering.nvidia.overlap import compute_by_now

RULES = Rules()

ALL_LANES = -1
_LAST_LANE = 31
_SPECIAL_FUNCTIONS = {
    "math.exp2": "nvvm.ex2",
    "math.log2": "nvvm.log2",
    "math.sqrt": "nvvm.sqrt.approx",
    "math.rsqrt": "nvvm.rsqrt",
}


@RULES.lowers("simt.thread_id")
def _thread_id(kernel: KernelBuilder, op: simt.ThreadId) -> None:
    bounds = attribute(f"#llvm.constant_range<i32, 0, {kernel.threads}>")
    kernel.registers[op.result] = [kernel.value("nvvm.read.ptx.sreg.tid.x", kernel.i32, range=bounds)]


@RULES.lowers("simt.block_id")
def _block_id(kernel: KernelBuilder, op: simt.BlockId) -> None:
    kernel.registers[op.result] = [kernel.value("nvvm.read.ptx.sreg.ctaid.x", kernel.i32)]


@RULES.lowers("simt.block_count")
def _block_count(kernel: KernelBuilder, op: simt.BlockCount) -> None:
    kernel.registers[op.result] = [kernel.value("nvvm.read.ptx.sreg.nctaid.x", kernel.i32)]


def _shuffle(kernel: KernelBuilder, kind: str, word: Value, lane: int) -> Value:
    operands = [kernel.integer(ALL_LANES), word, kernel.integer(lane), kernel.integer(_LAST_LANE)]
    return kernel.value("nvvm.shfl.sync", kernel.i32, *operands, kind=attribute(f"#nvvm<shfl_kind {kind}>"))


@RULES.lowers("simt.uniform")
def _uniform(kernel: KernelBuilder, op: simt.Uniform) -> None:
    """ptxas knows that a value read from one lane is the same in all, and keeps it in a uniform register."""
    kernel.registers[op.result] = [_shuffle(kernel, "idx", kernel.registers.scalar(op.value), 0)]


@RULES.lowers("simt.schedule_barrier")
def _schedule_barrier(kernel: KernelBuilder, op: simt.ScheduleBarrier) -> None:
    compute_by_now(kernel, kernel.registers.scalars(op.value))


@RULES.lowers("simt.shuffle_xor")
def _shuffle_xor(kernel: KernelBuilder, op: simt.ShuffleXor) -> None:
    words = [_shuffle(kernel, "bfly", word, op.mask) for word in kernel.registers.words(op.value)]
    kernel.registers.set_words(op.result, words)


@RULES.lowers("simt.warp_reduce")
def _warp_reduce(kernel: KernelBuilder, op: simt.WarpReduce) -> None:
    operation, words = "add" if op.kind == "sum" else op.kind, []
    for word in kernel.registers.words(op.value):
        ptx = Instruction(kernel)
        ptx.writes([kernel.i32])
        words += ptx.emit(f"redux.sync.{operation}.s32 $0, {ptx.read(word)}, {ALL_LANES};")
    kernel.registers.set_words(op.result, words)


@RULES.lowers("simt.elect")
def _elect(kernel: KernelBuilder, op: simt.Elect) -> None:
    kernel.registers[op.result] = [kernel.value("nvvm.elect.sync", kernel.i1)]


@RULES.lowers("simt.set_registers")
def _set_registers(kernel: KernelBuilder, op: simt.SetRegisters) -> None:
    action = attribute(f"#nvvm<action {'increase' if op.increase else 'decrease'}>")
    kernel.effect("nvvm.setmaxregister", regCount=integer_attribute(op.count), action=action)


@RULES.lowers(*_SPECIAL_FUNCTIONS)
def _special_function(kernel: KernelBuilder, op: ir.OpView) -> None:
    name = _SPECIAL_FUNCTIONS[name_of(op)]
    map_scalars(kernel, op, lambda value: kernel.value(name, kernel.f32, value, ftz=ir.BoolAttr.get(True)))


@RULES.lowers("arith.divf")
def _divide(kernel: KernelBuilder, op: ir.OpView) -> None:
    """div.full is within 2 ulp. The correctly rounded div.rn calls a subroutine, which costs registers."""
    if element_of(op.result.type) != kernel.f32:
        float_op(kernel, op)
    elif constant_of(op.operands[0]) == 1:  # One instruction, where div.full adds four for subnormal numbers.
        map_scalars(kernel, op, lambda _, divisor: kernel.value("nvvm.rcp.approx.ftz.f", kernel.f32, divisor))
    else:
        map_scalars(kernel, op, lambda *pair: kernel.value("nvvm.divf", kernel.f32, *pair, full=ir.BoolAttr.get(True)))


def round_together(builder: Builder, low: Value, high: Value, type_: ir.Type) -> Value:
    pair = ir.VectorType.get([2], type_)
    return builder.value(f"nvvm.convert.f32x2.to.{type_}x2", pair, high, low, rnd=attribute("#nvvm.fp_rnd_mode<rn>"))
