"""Warp specialisation: one role fills the rings and another uses them, in step through full and empty mbarriers.

Where a body discards the boxes that it has copied, a third role does that, as each one lands.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from trilith.dialect import tile
from trilith.dialect.definition import Value, effects_of
from trilith.dialect.mlir import ir, rewrite
from trilith.dialect.structure import name_of, ops_of, target_of, users, walk
from trilith.dialect.tile.types import is_shared, is_tile
from trilith.passes.base import PassError
from trilith.passes.rewriting import Slice, apply_patterns, contains, definer, erase, ops_before, terminator
from trilith.passes.tile.pipeline_rings.uses import Use, declare_mbarriers, reads_own_output

_REGISTER_FILE = 65536
_MOST_REGISTERS = 240


def split_roles(team: tile.Team, uses: list[Use]) -> None:
    by_tma = {use.ring.result: use.transport == "tma" for use in uses}
    swept = _swept_rings(uses) if all(by_tma.values()) else set()
    signals = {
        ring: [
            declare_mbarriers(tile.ring_of(ring), warps)
            for warps in (1 if tma else tile.WARPGROUP, team.warps + (ring in swept))
        ]
        for ring, tma in by_tma.items()
    }
    producing = {op.operation for op in ops_of(team, tile.AwaitFlag)}
    producing |= {op.operation for op in ops_of(team, tile.AwaitPrevious) if op.for_producer}
    sweeping: set[ir.Operation] = set()
    for use in uses:
        _check_self_contained(use.produce)
        with _gathering(producing, use):
            _signal_production(use, *signals[use.ring.result])
        _signal_consumption(use, *signals[use.ring.result])
        if use.ring.result in swept:
            with _gathering(sweeping, use):
                _sweep(use, *signals[use.ring.result])
        use.dissolve()

    apply_patterns(team, _drop_repeated_fence, _drop_repeated_barrier)
    declarations = [op for op in team.block.operations if isinstance(op, tile.Ring | tile.Mbarriers)]
    body = [op for op in team.block.operations if op not in declarations]
    effects, others = [op for op in walk(team) if effects_of(op).is_observable], producing | sweeping
    consumer = Slice(team.block, (op for op in effects if op.operation not in others))
    filler = Slice(team.block, (op for op in effects if op.operation in producing))
    if any(is_tile(value) and definer(value).operation not in producing for value in filler.values):
        raise PassError(team, "has a producer that depends on what its consumers compute")
    if reads_own_output(team, filler):
        raise PassError(team, "has a producer that reads a buffer which the kernel writes")

    many, few = _register_budgets(team)
    roles = [(consumer, 0, team.warps, many), (filler, team.warps, 1 if all(by_tma.values()) else tile.WARPGROUP, few)]
    if sweeping:
        roles.append((Slice(team.block, (op for op in effects if op.operation in sweeping)), team.warps + 1, 1, few))
    for needed, *place in roles:
        needed.ops -= {op.operation for op in declarations}
        with ir.InsertionPoint(team.block), team.location:
            block = tile.Role(*place).body.blocks.append()
        with ir.InsertionPoint(block):
            needed.copy({})
    erase(body)


@contextmanager
def _gathering(ops: set[ir.Operation], use: Use) -> Iterator[None]:
    """Adds those that are built beside the use."""
    block = use.produce.operation.block
    before = set(block.operations)
    yield
    ops |= {op.operation for outer in block.operations if outer not in before for op in (outer, *walk(outer))}


def _discard_of(use: Use) -> tile.Discard | None:
    found = [] if use.copy is None else [op for op in users(use.copy.source) if isinstance(op, tile.Discard)]
    return next((op for op in found if op.operation.block == use.produce.operation.block), None)


def _swept_rings(uses: list[Use]) -> set[Value]:
    return {use.ring.result for use in uses} - {use.ring.result for use in uses if _discard_of(use) is None}


def _sweep(use: Use, full: Value, empty: Value) -> None:
    """This role gives the slot back too, or it could miss a phase."""
    discard = _discard_of(use)
    assert discard is not None
    with ir.InsertionPoint(use.produce), discard.location:
        tile.Await(full, use.count, previous=False, leader=False)
        tile.Discard(discard.box)
        tile.Arrive(empty, use.count)
    discard.operation.erase()


def _check_self_contained(produce: tile.Produce) -> None:
    for op in walk(produce):
        if any(is_shared(value) and not contains(produce, definer(value)) for value in op.operands):
            raise PassError(op, "runs on the producer's warps, and so cannot use the consumers' shared tiles")


def _signal_production(use: Use, full: Value, empty: Value) -> None:
    with ir.InsertionPoint(use.produce), use.produce.location:
        tile.Await(empty, use.count, previous=True, leader=use.transport == "tma")
        if use.copy is not None and use.transport == "tma":
            mapping: dict[Value, Value] = {}
            Slice(use.produce.block, values=[use.copy.source]).copy(mapping)
            box = mapping.get(use.copy.source, use.copy.source)
            tile.TensorCopy(box, use.first_slot.result, full, use.count)
            return
        use.inline_producer()
        if any(effects_of(op).async_proxy for op in _readers(use.consume.result)):
            tile.Fence()
        tile.Barrier(within_warp=True)
        tile.Arrive(full, use.count)


def _signal_consumption(use: Use, full: Value, empty: Value) -> None:
    with ir.InsertionPoint(use.consume), use.consume.location:
        tile.Await(full, use.count, previous=False, leader=False)
    readers = [op for op in _readers(use.consume.result) if not effects_of(op).async_proxy]
    if use.transport == "tma" and readers:
        # A warp that branches past all the readers has nothing to order before the next copy.
        branch = readers[0].operation.parent.opview
        skippable = name_of(branch) == "scf.if" and not contains(branch, use.release)
        together = all(op.operation.block == readers[0].operation.block for op in readers)
        place = terminator(readers[0].operation.block) if skippable and together else use.release
        with ir.InsertionPoint(place), use.release.location:
            tile.Fence()
    with ir.InsertionPoint(use.release), use.release.location:
        tile.Barrier(within_warp=True)
        tile.Arrive(empty, use.count)


def _drop_repeated_fence(op: tile.Fence, rewriter: rewrite.PatternRewriter) -> bool:
    """Of releases that follow each other, the first one's fence serves all."""
    releases = takewhile(lambda each: isinstance(each, tile.Fence | tile.Barrier | tile.Arrive), ops_before(op))
    if repeated := any(isinstance(each, tile.Fence) for each in releases):
        rewriter.erase_op(op)
    return repeated


def _drop_repeated_barrier(op: tile.Barrier, rewriter: rewrite.PatternRewriter) -> bool:
    """So does its barrier, unless a fence has come since."""
    earlier = next((each for each in ops_before(op) if not isinstance(each, tile.Arrive)), None)
    if repeated := op.within_warp and isinstance(earlier, tile.Barrier):
        rewriter.erase_op(op)
    return repeated


def _readers(shared: Value) -> list[ir.OpView]:
    return [each for op in users(shared) for each in (_readers(op.result) if isinstance(op, tile.Transpose) else [op])]


def _register_budgets(team: tile.Team) -> tuple[int, int]:
    """What a consumer thread and a producer thread may use; zeros where there is nothing to gain by trading."""
    threads = team.all_warps * target_of(team).lanes * (team.resident if isinstance(team, tile.Kernel) else 1)
    at_entry = _REGISTER_FILE // threads // 8 * 8
    spare = at_entry * team.all_warps - team.producer_registers * tile.WARPGROUP
    consumer = min(spare // team.warps // 8 * 8, _MOST_REGISTERS)
    return (consumer, team.producer_registers) if consumer > at_entry else (0, 0)
