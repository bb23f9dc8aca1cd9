"""Shared tiles: their addresses, and moves to and from registers."""

from trilith.dialect import simt, tile
from trilith.dialect.definition import Value
from trilith.dialect.layout import LinearMap, log2
from trilith.dialect.scalars import element_bytes
from trilith.dialect.tile.types import (
    bytes_of,
    element_type,
    is_shared,
    is_tile,
    register_layout,
    shape_of,
    shared_layout,
)
from trilith.language.arithmetic import Expr, compare
from trilith.lowering.simt.global_memory import first_holder, load_global, store_global, write_indexed
from trilith.lowering.simt.registers import Registers, element_at, join, span, vector_type
from trilith.lowering.simt.synchronization import lap_and_slot
from trilith.lowering.simt.thread import Thread, evaluate, rule
from trilith.passes.base import PassError
from trilith.passes.tile.shared_memory import Move, moves_of


@rule(tile.Alloc, tile.Ring)
def _allocation(op: tile.Alloc | tile.Ring, thread: Thread) -> Expr:
    if op.offset == tile.UNPLACED:
        raise PassError(op, "has no offset: run tile-allocate first")
    return thread.shared(op.offset)


@rule(tile.Slot)
def _slot(op: tile.Slot, thread: Thread) -> Expr:
    return thread[op.ring] + lap_and_slot(op.count, tile.ring_of(op.ring).depth, thread)[1] * bytes_of(op.ring)


class _Access:
    """The instructions that move a shared tile in one thread, and perhaps at one `step` of a product's loop."""

    def __init__(self, move: Move, thread: Thread, step: Expr | None = None) -> None:
        stored = shared_layout(move.shared)
        self._width, self._offset_of = element_bytes(element_type(move.shared)), stored.offset_of
        plan = move.plan(stored)
        addresses = LinearMap.of(basis * self._width for basis in plan.addresses.bases)
        bits = log2(thread.warps * thread.target.lanes)
        self._own = evaluate(LinearMap(addresses.bases[:bits]), thread.number)
        if step is not None:
            self._own ^= evaluate(LinearMap(addresses.bases[bits:]), step)
        self._base, self._support = thread[move.shared], addresses.support
        self.instruction, self.group = plan.instruction, plan.group

    def around(self, index: int) -> tuple[list[int], Expr]:
        """The elements that move together with `index`, and the address to give."""
        first = index & ~sum(self.group)
        offset = self._offset_of(first) * self._width
        xor_bits = offset & self._support  # Other bits add where they would XOR, and so become immediates.
        return span(self.group, first), self._base + (self._own ^ xor_bits) + (offset ^ xor_bits)


def read_shared(move: Move, thread: Thread, step: Expr | None = None) -> Registers:
    """Registers that are loaded when they are first taken, which keeps their lives short."""
    access = _Access(move, thread, step)

    def fetch(index: int) -> tuple[list[int], Expr]:
        indices, address = access.around(index)
        type_ = vector_type(len(indices), element_type(move.shared))
        if access.instruction:
            return indices, Expr(simt.MatrixLoad(address.value, access.instruction, type_).result)
        return indices, Expr(simt.SharedLoad(address.value, type_).result)

    return Registers(fetch)


@rule(tile.Load)
def _load(op: tile.Load, thread: Thread) -> Expr | Registers:
    if is_shared(op.source):
        return read_shared(moves_of(op)[0], thread)
    return load_global(op, thread)


@rule(tile.LoadPart)
def _load_part(op: tile.LoadPart, thread: Thread) -> Expr:
    (move,), (top, left) = moves_of(op), op.offsets
    return read_shared(move, thread).take(span(move.layout.registers, top * shape_of(op.source)[1] + left))


@rule(tile.LoadStrided)
def _load_strided(op: tile.LoadStrided, thread: Thread) -> Expr:
    return read_shared(moves_of(op)[0], thread).take(span(op.stride.layout.registers, op.stride.start))


@rule(tile.Store)
def _store(op: tile.Store, thread: Thread) -> None:
    if is_shared(op.destination):
        _write_shared(moves_of(op)[0], thread.registers(op.value), thread)
    else:
        store_global(op.destination, register_layout(op.value), thread.registers(op.value), thread)


@rule(tile.StoreStrided)
def _store_strided(op: tile.StoreStrided, thread: Thread) -> None:
    layout, start = op.stride.layout, op.stride.start
    held = Registers.of(span(layout.registers, start), thread[op.value])
    if is_shared(op.destination):
        _write_shared(moves_of(op)[0], held, thread, start)
    else:
        store_global(op.destination, layout, held, thread, start)


def _write_shared(move: Move, held: Registers, thread: Thread, start: int = 0) -> None:
    access, storing = _Access(move, thread), first_holder(move.layout, thread)
    for first in span([basis for basis in move.layout.registers if basis not in access.group], start):
        indices, address = access.around(first)
        if access.instruction:
            simt.MatrixStore(held.take(indices).value, address.value, access.instruction)
        else:
            simt.SharedStore(held.take(indices).value, address.value, storing.value)


def _address_in(column: Value, place: Expr, thread: Thread) -> Value:
    offset = evaluate(shared_layout(column).offset_of, place)
    return (thread[column] + offset * element_bytes(element_type(column))).value


@rule(tile.Lookup)
def _lookup(op: tile.Lookup, thread: Thread) -> Expr:
    def read(place: Expr) -> Expr:
        type_ = vector_type(1, element_type(op.column))
        return Expr(simt.SharedLoad(_address_in(op.column, place, thread), type_).result)

    places = thread[op.places]
    if not is_tile(op.places):
        return element_at(read(places), 0)
    return join([read(element_at(places, position)) for position in range(places.shape[0])])


@rule(tile.Scatter)
def _scatter(op: tile.Scatter, thread: Thread) -> None:
    if not is_shared(op.buffer):
        write_indexed(op, thread)
        return
    layout, values = register_layout(op.values), thread.registers(op.values)
    for position, index in enumerate(layout.indices()):
        place = element_at(thread[op.places], position)
        valid = compare("below", place, shape_of(op.buffer)[0]) & first_holder(layout, thread)
        simt.SharedStore(values.take([index]).value, _address_in(op.buffer, place, thread), valid.value)
