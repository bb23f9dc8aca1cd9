"""What fusions need of a block of ops on tensors: which op waits for which, and an order that respects it.

A fused op has the inputs and the users of all its parts, and often no place in the block lies after the first and
before the second. So a fusion only checks that it closes no cycle, builds its op anywhere, and sorts the block again.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from trilith.dialect.composite import Composite
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, producer, walk

_PURE_DIALECTS = ("arith", "math", "tensor")


def agree(first: Any, second: Any, *fields: str) -> bool:
    """Whether two ops stand in one block and are equal in the named operands and attributes."""
    same_block = first.operation.block == second.operation.block
    return same_block and all(_equal(getattr(first, name), getattr(second, name)) for name in fields)


def can_feed(values: Iterable[Value | None], ops: Iterable[Any]) -> bool:
    """Whether `values` can be computed ahead of all `ops`, which stand in one block."""
    barred = {op.operation for op in ops}
    block = next(iter(barred)).block
    first = next(op for op in block.operations if op.operation in barred)
    seen: set[ir.Operation] = set()
    waiting = list(_producers(values, block))
    while waiting:
        op = waiting.pop()
        if op.operation in seen or op.operation.is_before_in_block(first.operation):
            continue
        if op.operation in barred or not _is_pure(op):
            return False
        seen.add(op.operation)
        waiting += _sources(op, block)
    return True


def restore_order(block: ir.Block) -> None:
    """Moves each op that is used too early up to its first user. The others keep their order."""
    placed: set[ir.Operation] = set()
    for user in list(block.operations):
        path = [] if user.operation in placed else [user]
        while path:
            late = next((op for op in _sources(path[-1], block) if op.operation not in placed), None)
            if late is not None:
                path.append(late)
                continue
            ready = path.pop().operation
            placed.add(ready)
            if path:
                ready.move_before(user.operation)


def replace(op: ir.OpView, **results: Value) -> None:
    """Erases `op`, whose users take the values given under its results' names."""
    for name, value in results.items():
        getattr(op, name).replace_all_uses_with(value)
    op.operation.erase()


def _equal(first: object, second: object) -> bool:
    """A value cannot be compared with None."""
    return first is second if first is None or second is None else first == second


def _is_pure(op: ir.OpView) -> bool:
    return isinstance(op, Composite) or name_of(op).partition(".")[0] in _PURE_DIALECTS


def _producers(values: Iterable[Value | None], block: ir.Block) -> Iterator[Any]:
    found = (producer(value) for value in values if value is not None)
    return (op for op in found if op is not None and op.operation.block == block)


def _sources(op: ir.OpView, block: ir.Block) -> Iterator[Any]:
    """The ops of `block` whose results `op` uses, itself or in its regions."""
    return _producers((operand for user in (op, *walk(op)) for operand in user.operands), block)
