"""Rules for a thread's place in the grid, its exchanges with other lanes, and arithmetic."""

from trilith.dialect import simt
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_of
from trilith.dialect.structure import name_of, producer
from trilith.lowering.llvm.arithmetic import float_op, map_scalars
from trilith.lowering.llvm.builder import attribute, integer_attribute, pointer, struct
from trilith.lowering.llvm.kernel import KernelBuilder, Rules

RULES, PORTABLE_RULES = Rules(), Rules()

DISPATCH_POINTER = "llvm.amdgcn.dispatch.ptr"
KEEP, OBSCURE = "v", "=v,0"  # the constraints of assembly that reads a register, and of one that may also change it
_CONSTANT_ADDRESS_SPACE = 4
_NOT_EQUAL = 1
_GRID_SIZE_OFFSET = 12  # of grid_size_x in HSA's dispatch packet

# The DPP controls that read lane `lane ^ mask`: three quad_perm, row_half_mirror, row_ror:8 and row_mirror.
_DPP_CONTROLS = {1: 0b10_11_00_01, 2: 0b01_00_11_10, 3: 0b00_01_10_11, 7: 0x141, 8: 0x128, 15: 0x140}


@RULES.lowers("simt.thread_id")
def _thread_id(kernel: KernelBuilder, op: simt.ThreadId) -> None:
    bounds = attribute(f"#llvm.constant_range<i32, 0, {kernel.threads}>")
    kernel.registers[op.result] = [kernel.value("rocdl.workitem.id.x", kernel.i32, range=bounds)]


@RULES.lowers("simt.block_id")
def _block_id(kernel: KernelBuilder, op: simt.BlockId) -> None:
    kernel.registers[op.result] = [kernel.value("rocdl.workgroup.id.x", kernel.i32)]


@RULES.lowers("simt.block_count")
def _block_count(kernel: KernelBuilder, op: simt.BlockCount) -> None:
    """From the dispatch packet, which counts threads. The usual source, a hidden argument, would add 256 bytes."""
    packet = kernel.intrinsic(DISPATCH_POINTER, pointer(_CONSTANT_ADDRESS_SPACE))
    field = kernel.offset_pointer(packet, kernel.integer(_GRID_SIZE_OFFSET))
    threads = kernel.value("llvm.load", kernel.i32, field, invariant=ir.UnitAttr.get())
    kernel.registers[op.result] = [kernel.with_constant("llvm.udiv", threads, kernel.threads)]


@RULES.lowers("simt.uniform")
def _uniform(kernel: KernelBuilder, op: simt.Uniform) -> None:
    kernel.registers[op.result] = [kernel.value("rocdl.readfirstlane", kernel.i32, kernel.registers.scalar(op.value))]


@RULES.lowers("simt.vote")
def _vote(kernel: KernelBuilder, op: simt.Vote) -> None:
    lanes = kernel.value("rocdl.ballot", kernel.i64, kernel.registers.scalar(op.value))
    none, differs = kernel.integer(0, kernel.i64), integer_attribute(_NOT_EQUAL, 64)
    kernel.registers[op.result] = [kernel.value("llvm.icmp", kernel.i1, lanes, none, predicate=differs)]


@RULES.lowers("simt.set_priority")
def _set_priority(kernel: KernelBuilder, op: simt.SetPriority) -> None:
    kernel.effect("rocdl.s.setprio", priority=integer_attribute(op.level, 16))


@RULES.lowers("simt.schedule_barrier")
def _schedule_barrier(kernel: KernelBuilder, op: simt.ScheduleBarrier) -> None:
    for scalar in kernel.registers.scalars(op.value):
        _hide(kernel, scalar, KEEP, [])


def _hide(kernel: KernelBuilder, value: Value, constraints: str, results: list[ir.Type]) -> ir.Operation:
    """Inline assembly with no text, which LLVM can neither move nor see through."""
    strings = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get(constraints)}
    return kernel.create("llvm.inline_asm", results, [value], **strings, has_side_effects=ir.UnitAttr.get())


@RULES.lowers("simt.shuffle_xor")
def _shuffle_xor(kernel: KernelBuilder, op: simt.ShuffleXor) -> None:
    words = kernel.registers.words(op.value)
    if op.mask == 0:
        words = [_hide(kernel, word, OBSCURE, [kernel.i32]).result for word in words]
    for distance in (32, 16):
        if op.mask & distance:
            words = [_swap_rows(kernel, word, distance) for word in words]
    if within_row := op.mask % 16:
        words = [_exchange_in_row(kernel, word, within_row) for word in words]
    kernel.registers.set_words(op.result, words)


@PORTABLE_RULES.lowers("simt.shuffle_xor")
def _permute(kernel: KernelBuilder, op: simt.ShuffleXor) -> None:
    """ds_bpermute takes four times the number of the lane to read, and passes through LDS without storing there."""
    if op.mask == 0:
        _shuffle_xor(kernel, op)
        return
    lane = kernel.with_constant("llvm.and", kernel.value("rocdl.workitem.id.x", kernel.i32), 63)
    address = kernel.with_constant("llvm.shl", kernel.with_constant("llvm.xor", lane, op.mask), 2)
    words = [kernel.value("rocdl.ds_bpermute", kernel.i32, address, word) for word in kernel.registers.words(op.value)]
    kernel.registers.set_words(op.result, words)


def _with_partner(kernel: KernelBuilder, word: Value, distance: int) -> list[Value]:
    """A swap of two copies leaves each lane its own word and its partner's, the lower lane's first."""
    types, off = [kernel.i32] * 2, ir.BoolAttr.get(False)
    both = kernel.value(f"rocdl.permlane{distance}.swap", struct(types), word, word, fi=off, boundControl=off)
    return kernel.fields(both, types)


def _swap_rows(kernel: KernelBuilder, word: Value, distance: int) -> Value:
    """The xor of all three is the partner's."""
    for copy in _with_partner(kernel, word, distance):
        word = kernel.value("llvm.xor", kernel.i32, word, copy)
    return word


_COMMUTATIVE = {"arith.addf": "llvm.fadd", "arith.maxnumf": "llvm.intr.maxnum"}


@RULES.lowers(*_COMMUTATIVE)
def _combine(kernel: KernelBuilder, op: ir.OpView) -> None:
    """A step of a reduction need not know which of the two words is the partner's."""
    own, exchange = op.operands[0], producer(op.operands[1])
    swaps = isinstance(exchange, simt.ShuffleXor) and exchange.value == own and exchange.mask in (16, 32)
    if not swaps or element_of(own.type) != kernel.f32:
        float_op(kernel, op)
        return
    pairs = [_with_partner(kernel, word, exchange.mask) for word in kernel.registers.words(own)]
    kernel.registers[op.result] = [
        kernel.value(_COMMUTATIVE[name_of(op)], kernel.f32, *(kernel.bitcast(word, kernel.f32) for word in pair))
        for pair in pairs
    ]


PORTABLE_RULES.lowers(*_COMMUTATIVE)(float_op)


def _exchange_in_row(kernel: KernelBuilder, word: Value, mask: int) -> Value:
    if mask not in _DPP_CONTROLS:
        pattern = mask << 10 | 0b11111  # the masks to xor, to or, and to and with the lane's number
        return kernel.value("rocdl.ds_swizzle", kernel.i32, word, kernel.integer(pattern))
    everywhere = integer_attribute(0b1111)
    return kernel.value(
        "rocdl.update.dpp",
        kernel.i32,
        kernel.value("llvm.mlir.poison", kernel.i32),
        word,
        dppCtrl=integer_attribute(_DPP_CONTROLS[mask]),
        rowMask=everywhere,
        bankMask=everywhere,
        boundCtrl=ir.BoolAttr.get(True),
    )


# v_log_f32 is to base 2.
_SPECIAL_FUNCTIONS = {
    "math.exp2": "rocdl.exp2",
    "math.log2": "rocdl.log",
    "math.sqrt": "rocdl.sqrt",
    "math.rsqrt": "rocdl.rsq",
}


@RULES.lowers(*_SPECIAL_FUNCTIONS)
def _special_function(kernel: KernelBuilder, op: ir.OpView) -> None:
    name = _SPECIAL_FUNCTIONS[name_of(op)]
    map_scalars(kernel, op, lambda value: kernel.value(name, kernel.f32, value))


@RULES.lowers("simt.mma")
def _mma(kernel: KernelBuilder, op: simt.Mma) -> None:
    registers = kernel.registers
    name, element = f"rocdl.mfma.f32.{op.instruction.removeprefix('mfma_')}", element_of(op.a.type)
    if element == kernel.f32:
        name, (a, b) = f"{name}f32", map(registers.scalar, (op.a, op.b))
    else:
        name = f"{name}.{element}"
        a, b = (kernel.bitcast(kernel.vector(registers.words(value)), value.type) for value in (op.a, op.b))
    c = kernel.vector(registers.scalars(op.c))
    unpermuted = {
        "cbsz": integer_attribute(0),
        "abid": integer_attribute(0),
        "blgp": attribute("#rocdl<mfma_perm_b none>"),
    }
    registers[op.result] = kernel.elements(kernel.value(name, c.type, a, b, c, **unpermuted))
