"""Rules for `scf`: blocks and branches, which carry each piece of a vector as an argument of its own."""

from collections.abc import Sequence

from trilith.dialect.definition import Value, effects_of
from trilith.dialect.effects import Scope
from trilith.dialect.mlir import ir
from trilith.dialect.structure import constant_of, name_of, walk
from trilith.lowering.llvm.builder import attribute, integer_attribute
from trilith.lowering.llvm.kernel import KernelBuilder, Rules
from trilith.lowering.llvm.registers import piece_types

RULES = Rules()

_SIGNED_LESS, _UNSIGNED_LESS = 2, 6
_NO_SIGNED_WRAP = 1
_SCALAR_PRODUCT, _SHORT_PRODUCT = {"simt.shared_load", "math.fma"}, 16


def _piece_types(values: Sequence[Value]) -> list[ir.Type]:
    return [type_ for value in values for type_ in piece_types(value.type)]


@RULES.lowers("scf.for")
def _for(kernel: KernelBuilder, op: ir.OpView) -> None:
    registers = kernel.registers
    operands = list(op.operands)
    start, stop, step = map(registers.scalar, operands[:3])
    source = op.regions[0].blocks[0]
    unsigned = "unsignedCmp" in op.attributes

    header = kernel.new_block([start.type, *_piece_types(op.results)])
    kernel.branch(header, [start, *(piece for value in operands[3:] for piece in registers.pieces(value))])
    index, *carried = header.arguments
    registers.set_pieces(source.arguments, [index, *carried])
    registers.set_pieces(op.results, carried)

    body = kernel.new_block()
    kernel.enter(body)
    yielded = kernel.lower(source)
    flags = integer_attribute(0 if unsigned else _NO_SIGNED_WRAP)
    following = kernel.value("llvm.add", index.type, index, step, overflowFlags=flags)
    kernel.branch(header, [following, *yielded], **_loop_attributes(op))

    after = kernel.new_block()
    kernel.enter(header)
    less = integer_attribute(_UNSIGNED_LESS if unsigned else _SIGNED_LESS, 64)
    kernel.branch_if(kernel.value("llvm.icmp", kernel.i1, index, stop, predicate=less), body, after)
    kernel.enter(after)


def _marks_main_loop(op: ir.OpView) -> bool:
    """The body of such a loop is laid out by its schedule."""
    return name_of(op) in ("simt.mma", "scf.for") or effects_of(op).synchronizes == Scope.WORKGROUP


def _loop_attributes(loop: ir.OpView) -> dict[str, ir.Attribute]:
    """LLVM unrolls only when told. ptxas may unroll a plain inner loop to batch loads, but would spill a main loop.

    It would also unroll a short scalar product whole, and then keep every step's addresses for the next product.
    """
    if any(map(_marks_main_loop, walk(loop))):
        return {"loop_annotation": attribute("#llvm.loop_annotation<unroll = <disable = true>>")}
    if set(map(name_of, walk(loop))) >= _SCALAR_PRODUCT and constant_of(loop.operands[1]) == _SHORT_PRODUCT:
        return {"loop_annotation": attribute("#llvm.loop_annotation<unroll = <count = 4 : i32>>")}
    return {}


@RULES.lowers("scf.if")
def _if(kernel: KernelBuilder, op: ir.OpView) -> None:
    before = kernel.block
    starts, ends = [], []
    for region in op.regions:
        starts.append(kernel.new_block())
        kernel.enter(starts[-1])
        yielded = kernel.lower(region.blocks[0]) if len(region.blocks) else []
        ends.append((kernel.block, yielded))

    after = kernel.new_block(_piece_types(op.results))
    for block, yielded in ends:
        kernel.enter(block)
        kernel.branch(after, yielded)
    kernel.enter(before)
    kernel.branch_if(kernel.registers.scalar(op.operands[0]), starts[0], starts[1])
    kernel.enter(after)
    kernel.registers.set_pieces(op.results, list(after.arguments))
