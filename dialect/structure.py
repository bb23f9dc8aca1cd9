"""Building and walking the IR, and what a module says about itself."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from trilith.dialect.definition import InvalidError
from trilith.dialect.locations import authored_location
from trilith.dialect.mlir import ir
from trilith.dialect.targets import ALL_TARGETS, Target

TARGET_ATTRIBUTE = "trilith.target"
STAGE_ATTRIBUTE = "trilith.stage"

OpT = TypeVar("OpT")


def emit(
    name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type], regions: int = 0, **attributes: ir.Attribute
) -> ir.Operation:
    """Creates an upstream op; this is several times faster than its generated builder."""
    return ir.Operation.create(name, results, operands, attributes, regions=regions, loc=authored_location())


def walk(root: ir.OpView | ir.Block) -> Iterator[ir.OpView]:
    """Every op nested in an op or a block, parents first. Ops added to a block already entered are not visited."""
    blocks = [root] if isinstance(root, ir.Block) else [block for region in root.regions for block in region.blocks]
    for block in blocks:
        for op in list(block.operations):
            nested = len(op.regions) > 0
            yield op
            if nested:
                yield from walk(op)


def ops_of(root: ir.OpView | ir.Block, kind: type[OpT]) -> list[OpT]:
    return [op for op in walk(root) if isinstance(op, kind)]


def outer_ops_of(root: ir.OpView, kind: type[OpT]) -> list[OpT]:
    """Like `ops_of`, but it does not look inside kernels, which hold nearly all the ops of a module."""
    found: list[OpT] = []
    for op in (op for region in root.regions for block in region.blocks for op in block.operations):
        if isinstance(op, kind):
            found.append(op)
        if name_of(op) not in ("tile.kernel", "simt.kernel"):
            found += outer_ops_of(op, kind)
    return found


def name_of(op: ir.OpView) -> str:
    name: str = op.operation.name
    return name


def ancestors(op: ir.OpView) -> Iterator[ir.OpView]:
    """The ops around `op`, innermost first."""
    op = op.operation
    while op.attached and (op := op.parent) is not None:
        yield op.opview


def lies_between(op: ir.OpView, first: ir.OpView, last: ir.OpView) -> bool:
    """Whether `op`, or an op around it, stands after `first` and before `last` in their block."""
    holders = (each for each in (op, *ancestors(op)) if each.operation.parent is not None)
    own = next((each for each in holders if each.operation.block == first.operation.block), None)
    return (
        own is not None
        and last.operation.block == own.operation.block
        and first.is_before_in_block(own)
        and own.is_before_in_block(last)
    )


def producer(value: ir.Value) -> ir.OpView:
    """The op whose result `value` is; None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.opview


def users(value: ir.Value) -> list[ir.OpView]:
    return [use.owner.opview for use in value.uses]


def constant_of(value: ir.Value) -> int | float | None:
    """The value of a scalar `arith.constant`, or of a vector that repeats one."""
    op = producer(value)
    if op is not None and name_of(op) == "vector.broadcast":
        return constant_of(op.operands[0])
    if op is None or name_of(op) != "arith.constant":
        return None
    literal = op.attributes["value"]
    if isinstance(value.type, ir.VectorType) and literal.is_splat:
        literal = literal.get_splat_value()
    found: int | float | None = getattr(literal, "value", None)
    return found


def unused_symbol(module: ir.Operation, name: str) -> str:
    """`name`, or that with a number if an op of the module has it."""
    ops = module.regions[0].blocks[0].operations
    taken = {op.attributes["sym_name"].value for op in ops if "sym_name" in op.attributes}
    return next(each for each in (name, *(f"{name}_{n + 2}" for n in range(len(taken)))) if each not in taken)


def target_of(op: ir.OpView) -> Target:
    """The target named by the nearest module around `op`, or by `op` itself."""
    holder = op.operation
    while holder is not None and TARGET_ATTRIBUTE not in holder.attributes:
        holder = holder.parent if holder.attached else None
    found = None if holder is None else holder.attributes[TARGET_ATTRIBUTE]
    name = getattr(found, "value", "")
    if name not in ALL_TARGETS:
        raise InvalidError(
            f"needs a module whose '{TARGET_ATTRIBUTE}' is one of {', '.join(ALL_TARGETS)}, found {found}"
        )
    return ALL_TARGETS[name]
