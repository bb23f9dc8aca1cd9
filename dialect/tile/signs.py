"""Which boxes may start before their buffer and reach into it. Only those pay for a check of both edges."""

from collections.abc import Sequence

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import constant_of, name_of, producer
from trilith.dialect.tile.memory import View

_UNSIGNED = (
    *("tile.unsigned", "tile.program_id", "tile.program_count", "tile.size", "memref.dim"),
    *("plan.multiprocessors", "plan.turn"),
    *("arith.divui", "arith.remui", "arith.shrui", "arith.extui"),
)
_IF_OPERANDS_ARE = ("arith.addi", "arith.muli", "arith.shli", "arith.minsi", "arith.ori", "arith.xori", "tile.uniform")
_IF_EITHER_IS = ("arith.maxsi", "arith.andi")
_BOUNDS = 3  # the operands of an `scf.for` ahead of those that it carries


def may_straddle(view: View, axis: int) -> bool:
    return view.extents[axis] > 1 and not is_unsigned(view.origins[axis])


def is_unsigned(number: Value) -> bool:
    """Whether an integer is known to be negative only where it has overflowed, and so lies past every buffer's end."""
    seen, unchecked = {number}, [number]
    while unchecked:
        premises = _premises(unchecked.pop())
        if premises is None:
            return False
        unchecked += set(premises) - seen
        seen.update(premises)
    return True


def _premises(number: Value) -> Sequence[Value] | None:
    """The number is unsigned if all of these are. None if nothing is known."""
    op = producer(number)
    if op is None:
        loop = number.owner.owner
        if name_of(loop) != "scf.for":
            return None
        start, _, step, *_ = loop.operands
        return _carried(loop, number.arg_number - 1) if number.arg_number else [start, step]
    name, operands = name_of(op), list(op.operation.operands)
    if name in _UNSIGNED or _is_unsigned_constant(number):
        return []
    if name in _IF_OPERANDS_ARE:
        return operands
    if name in _IF_EITHER_IS:
        return [] if any(map(_is_unsigned_constant, operands)) else operands
    if name == "arith.select":
        return operands[1:]
    if name == "scf.if":
        return _yielded(op, list(op.results).index(number))
    return _carried(op, list(op.results).index(number)) if name == "scf.for" else None


def _is_unsigned_constant(number: Value) -> bool:
    known = constant_of(number)
    return known is not None and known >= 0


def _yielded(op: ir.OpView, position: int) -> list[Value]:
    return [block.operations[-1].operands[position] for region in op.regions for block in region.blocks]


def _carried(loop: ir.OpView, position: int) -> list[Value]:
    return [loop.operands[_BOUNDS + position], *_yielded(loop, position)]
