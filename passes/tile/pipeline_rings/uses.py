"""The uses of a kernel's rings: how each is numbered, and by what means its slot is filled."""

from collections import defaultdict
from dataclasses import dataclass

from trilith.dialect import tile
from trilith.dialect.definition import Value, written_by
from trilith.dialect.layout import RegisterLayout
from trilith.dialect.mlir import ir, rewrite
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import ops_of, target_of, walk
from trilith.dialect.targets import Transport
from trilith.dialect.tile.copies import async_copy_obstacle, tensor_copy_obstacle
from trilith.dialect.tile.types import BoxType, MbarriersType, element_type, shape_of, tile_type
from trilith.language.arithmetic import Expr, lift
from trilith.passes.rewriting import (
    Slice,
    blocks_of,
    clone,
    erase,
    is_control_flow,
    is_loop,
    terminator,
    with_more_results,
)


@dataclass
class Use:
    """A produce, with the consume and the release that follow it."""

    produce: tile.Produce
    consume: tile.Consume
    release: tile.Release
    ring: tile.Ring
    first_slot: tile.Slot  # ahead of the produce, which holds the use's number however loops are rebuilt
    copy: tile.Copy | None  # the whole of the producer's work, if that is one copy
    transport: Transport | None  # None if the producer computes

    @property
    def count(self) -> Value:
        return self.first_slot.count

    def slot(self, count: Value) -> Value:
        return tile.Slot(self.ring.result, count, self.consume.result.type).result

    def inline_producer(self) -> None:
        """Copies the producer's body to the insertion point."""
        mapping = {self.produce.slot: self.first_slot.result}
        for op in self.produce.block.operations:
            clone(op, mapping)

    def dissolve(self) -> None:
        self.consume.result.replace_all_uses_with(self.first_slot.result)
        erase([self.produce, self.consume, self.release])


def find_uses(team: tile.Team) -> list[Use]:
    slots: list[tile.Slot] = []
    if rings := ops_of(team, tile.Ring):
        with ir.InsertionPoint.at_block_begin(team.block), team.location:
            zero = lift(0).value
        _number(team.block, {ring.result: zero for ring in rings}, slots)
    uses = []
    for produce, slot in zip(ops_of(team, tile.Produce), slots, strict=True):
        copy = _sole_copy(produce)
        transport = None if copy is None else _transport(copy)
        uses.append(Use(produce, *produce.partners(), tile.ring_of(produce.ring), slot, copy, transport))
    for use in uses:  # All of a ring's slots are signalled alike, so TMA fills all of them or none.
        if use.transport == "tma" and any(other.ring == use.ring and other.transport != "tma" for other in uses):
            use.transport = "registers"
    return uses


def _number(block: ir.Block, counts: dict[Value, Value], slots: list[tile.Slot]) -> None:
    """Threads the rings' counters through the block, and leaves their final values in `counts`."""
    following: dict[Value, Value] = {}
    for op in list(block.operations):
        if isinstance(op, tile.Produce):
            count = counts[op.ring]
            with ir.InsertionPoint(op), op.location:
                slots.append(tile.Slot(op.ring, count, op.slot.type))
                if count not in following:
                    following[count] = (Expr(count) + 1).value
            counts[op.ring] = following[count]
        elif is_control_flow(op) and (groups := _in_step(op, counts)):
            first, initial = len(op.results), [counts[rings[0]] for rings in groups]
            grown = with_more_results(op, initial)
            for inner in blocks_of(grown):
                leaving = _shared_out(groups, list(inner.arguments)[1 + first :] if is_loop(grown) else initial)
                _number(inner, leaving, slots)
                for number, rings in enumerate(groups, first):
                    terminator(inner).operands[number] = leaving[rings[0]]
            counts.update(_shared_out(groups, list(grown.results)[first:]))


def _in_step(op: ir.OpView, counts: dict[Value, Value]) -> list[list[Value]]:
    """The rings that `op` uses, in groups that advance together. A group needs its slot and phase worked out once."""
    places = defaultdict(list)
    for produce in ops_of(op, tile.Produce):
        places[produce.ring].append(produce.operation.block)
    groups = defaultdict(list)
    for ring, blocks in places.items():
        groups[counts[ring], *blocks].append(ring)
    return list(groups.values())


def _shared_out(groups: list[list[Value]], counters: list[Value]) -> dict[Value, Value]:
    return {ring: counter for rings, counter in zip(groups, counters, strict=True) for ring in rings}


def _sole_copy(produce: tile.Produce) -> tile.Copy | None:
    writers = [op for op in walk(produce) if written_by(op)]
    if len(writers) != 1 or not isinstance(copy := writers[0], tile.Copy):
        return None
    return copy if copy.destination == produce.slot and copy.operation.block == produce.block else None


def _transport(copy: tile.Copy) -> Transport:
    target = target_of(copy)
    transport = target.transport
    if transport == "tma" and tile.view_of(copy.source).shared_list is not None:
        transport = "cp.async"  # TMA would take an instruction for each row, and all from one thread.
    if transport == "tma":
        obstacle = tensor_copy_obstacle(copy.source, copy.destination)
    else:
        obstacle = async_copy_obstacle(copy.source, copy.destination, tile.warps_of(copy), target)
    return "registers" if obstacle else transport


def declare_mbarriers(ring: tile.Ring, arrivals: int) -> Value:
    with ir.InsertionPoint(ring), ring.location:
        return tile.Mbarriers(ring.depth, arrivals, tile.UNPLACED, MbarriersType.get()).result


def load_for(box: Value, slot: Value, at: ir.OpView) -> Value:
    """Loads a box into registers on its way to `slot`."""
    element = element_type(slot)
    layout = RegisterLayout.coalesced(shape_of(slot), element_bytes(element), target_of(at).lanes, tile.warps_of(at))
    return tile.Load(box, tile_type(layout, element)).result


def copy_through_registers(op: tile.Copy, rewriter: rewrite.PatternRewriter) -> bool:
    tile.Store(load_for(op.source, op.destination, op), op.destination)
    rewriter.erase_op(op)
    return True


def reads_own_output(team: tile.Team, needed: Slice) -> bool:
    """Whether a slice reads a buffer that the team writes, in which case it must not run early.

    It may overtake a discard, which can only spoil what it reads.
    """
    places = (place for op in walk(team) if not isinstance(op, tile.Discard) for place in written_by(op))
    buffers = (tile.view_of(place).buffer if isinstance(place.type, BoxType) else place for place in places)
    return any(isinstance(buffer.type, ir.MemRefType) and buffer in needed.values for buffer in buffers)
