"""Warp specialisation: one role fills the rings and another uses them, in step through full and empty mbarriers."""

from itertools import takewhile

from trilith.dialect import tile
from trilith.dialect.definition import Value, effects_of
from trilith.dialect.mlir import ir, rewrite
from trilith.dialect.structure import name_of, target_of, users, walk
from trilith.dialect.tile.types import is_shared, is_tile
from trilith.passes.base import PassError
from trilith.passes.rewriting import Slice, apply_patterns, contains, definer, erase, ops_before, terminator
from trilith.passes.tile.pipeline_rings.uses import Use, declare_mbarriers, reads_own_output

_REGISTER_FILE = 65536
_MOST_REGISTERS = 240


def split_roles(kernel: tile.Kernel, uses: list[Use]) -> None:
    by_tma = {use.ring.result: use.transport == "tma" for use in uses}
    signals = {
        ring: tuple(
            declare_mbarriers(tile.ring_of(ring), warps) for warps in (1 if tma else tile.WARPGROUP, kernel.warps)
        )
        for ring, tma in by_tma.items()
    }
    producing: set[ir.Operation] = set()
    for use in uses:
        _check_self_contained(use.produce)
        before = set(use.produce.operation.block.operations)
        _signal_production(use, *signals[use.ring.result])
        added = [op for op in use.produce.operation.block.operations if op not in before]
        producing |= {op.operation for outer in added for op in (outer, *walk(outer))}
        _signal_consumption(use, *signals[use.ring.result])
        use.dissolve()

    apply_patterns(kernel, _drop_repeated_fence, _drop_repeated_barrier)
    declarations = [op for op in kernel.block.operations if isinstance(op, tile.Ring | tile.Mbarriers)]
    body = [op for op in kernel.block.operations if op not in declarations]
    effects = [op for op in walk(kernel) if effects_of(op).is_observable]
    consumer = Slice(kernel.block, (op for op in effects if op.operation not in producing))
    filler = Slice(kernel.block, (op for op in effects if op.operation in producing))
    if any(is_tile(value) and definer(value).operation not in producing for value in filler.values):
        raise PassError(kernel, "has a producer that depends on what its consumers compute")
    if reads_own_output(kernel, filler):
        raise PassError(kernel, "has a producer that reads a buffer which the kernel writes")

    budgets = _register_budgets(kernel)
    filling_warps = 1 if all(by_tma.values()) else tile.WARPGROUP
    for needed, first, warps, registers in zip(
        (consumer, filler), (0, kernel.warps), (kernel.warps, filling_warps), budgets, strict=True
    ):
        needed.ops -= {op.operation for op in declarations}
        with ir.InsertionPoint(kernel.block), kernel.location:
            block = tile.Role(first, warps, registers).body.blocks.append()
        with ir.InsertionPoint(block):
            needed.copy({})
    erase(body)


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


def _register_budgets(kernel: tile.Kernel) -> tuple[int, int]:
    """What a consumer thread and a producer thread may use; zeros where there is nothing to gain by trading."""
    threads = kernel.all_warps * target_of(kernel).lanes * kernel.resident
    at_entry = _REGISTER_FILE // threads // 8 * 8
    spare = at_entry * kernel.all_warps - kernel.producer_registers * tile.WARPGROUP
    consumer = min(spare // kernel.warps // 8 * 8, _MOST_REGISTERS)
    return (consumer, kernel.producer_registers) if consumer > at_entry else (0, 0)
