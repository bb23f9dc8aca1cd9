"""Starts a fused kernel's small loads together. Left with their bodies, each would wait for memory in its turn."""

from itertools import groupby
from math import prod

from trilith.dialect import tile
from trilith.dialect.definition import Value, effects_of
from trilith.dialect.mlir import ir
from trilith.dialect.structure import producer, target_of, users, walk
from trilith.dialect.tile.types import BoxType, contents
from trilith.language.tiles import full, schedule_barrier
from trilith.passes.rewriting import Slice, blocks_of, is_control_flow, is_loop
from trilith.passes.tile.fuse.launches import Launched

_MOST_REGISTERS = 32  # of a thread, for the loads that move in one stretch of code


def hoist_loads(launched: Launched) -> None:
    kernel = launched.kernel
    writers = {op.operation: memory for memory in launched.writes for op in launched.accesses(memory) if _writes(op)}
    for block in [kernel.block, *(each for op in walk(kernel) if is_control_flow(op) for each in blocks_of(op))]:
        for is_fence, ops in groupby(list(block.operations), _is_fence):
            if not is_fence:
                _hoist(list(ops), launched, writers, _MOST_REGISTERS * kernel.warps * target_of(kernel).lanes)


def _writes(op: ir.OpView) -> bool:
    return bool(effects_of(op).writes)


def _is_fence(op: ir.OpView) -> bool:
    """A load that crossed it would hold its registers for long, or would not wait as it should."""
    return any(is_loop(each) or effects_of(each).synchronizes for each in (op, *walk(op)))


def _size(load: tile.Load) -> int:
    return int(prod(contents(load.source.type).shape))


def _hoist(ops: list[ir.OpView], launched: Launched, writers: dict[ir.Operation, Value], room: int) -> None:
    written: set[Value] = set()
    free: dict[ir.Operation, ir.OpView] = {}  # those that could stand first: loads, and what works out their boxes
    waiting = {op.operation: op for op in ops}

    def sources(op: ir.OpView) -> list[ir.OpView]:
        return [each for each in map(producer, op.operands) if each is not None and each.operation in waiting]

    def move(op: ir.OpView) -> None:
        for source in sources(op):
            move(source)
        if waiting.pop(op.operation, None) is not None and (first := next(iter(waiting), None)) is not None:
            op.operation.move_before(first)

    for op in ops:
        written |= {writers[each.operation] for each in (op, *walk(op)) if each.operation in writers}
        if isinstance(op, tile.Load) and isinstance(op.source.type, BoxType):
            view = tile.view_of(op.source)
            is_free = view.rows is None and launched.allocation(view.buffer) not in written
        else:
            is_free = len(op.results) == 1 and not len(op.regions) and not effects_of(op).fields
        if is_free and all(each.operation in free for each in sources(op)):
            free[op.operation] = op
    loads = [op for op in free.values() if isinstance(op, tile.Load)]
    addressing = Slice(ops[0].operation.block, loads).ops
    for size, equals in groupby(sorted(loads, key=_size), _size):  # The parts of a large tile stay together.
        if (room := room - size * len(group := list(equals))) >= 0:
            for load in group:
                move(load)
    takers = {user.operation for load in loads for user in users(load.result)} - addressing
    if len(loads) > 1 and (first := next((op for op in waiting.values() if op.operation in takers), None)):
        _keep_order_at(first)  # or ptxas would wait for some loads before it starts the others
        large = [load for load in loads if load.operation in waiting]
        if 0 < len(large) < len(loads) and large[0].operation.is_before_in_block(first):
            _keep_order_at(large[0])  # Loads arrive in order, so a small one must not stand behind a large one.


def _keep_order_at(op: ir.OpView) -> None:
    with ir.InsertionPoint(op), op.location:
        schedule_barrier(full((1, 1), 0.0))
