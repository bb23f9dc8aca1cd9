"""Shared tiles: their addresses, and moves to and from registers."""

from dataclasses import replace

from trilith.dialect import simt, tile
from trilith.dialect.arithmetic import Expr, lift
from trilith.dialect.definition import Value
from trilith.dialect.layout import LinearMap, RegisterLayout, plan_access
from trilith.dialect.scalars import element_bytes
from trilith.dialect.tile.types import bytes_of, element_type, is_shared, register_layout, shape_of, shared_layout
from trilith.lowering.simt.global_memory import first_holder, load_global, store_global
from trilith.lowering.simt.registers import Registers, span, vector_type
from trilith.lowering.simt.thread import Thread, evaluate, rule
from trilith.passes.base import PassError


@rule(tile.Alloc, tile.Ring)
def _allocation(op: tile.Alloc | tile.Ring, thread: Thread) -> Expr:
    if op.offset == tile.UNPLACED:
        raise PassError(op, "has no offset: run tile-allocate first")
    return lift(op.offset)


@rule(tile.Slot)
def _slot(op: tile.Slot, thread: Thread) -> Expr:
    return thread[op.ring] + thread[op.count] % tile.ring_of(op.ring).depth * bytes_of(op.ring)


class _Access:
    """The instructions that move a shared tile to or from `layout`, in the thread numbered `number`."""

    def __init__(
        self, shared: Value, layout: RegisterLayout, offered: tuple[str, ...], base: Expr, number: Expr
    ) -> None:
        self._width, self._base = element_bytes(element_type(shared)), base
        self._offset_of = shared_layout(shared).offset_of
        plan = plan_access(layout, shared_layout(shared), self._width, offered)
        addresses = LinearMap.of(basis * self._width for basis in plan.addresses.bases)
        self._own, self._support = evaluate(addresses, number), addresses.support
        self.instruction, self.group = plan.instruction, plan.group

    def around(self, index: int) -> tuple[list[int], Expr]:
        """The elements that move together with `index`, and the address to give."""
        first = index & ~sum(self.group)
        offset = self._offset_of(first) * self._width
        twist = offset & self._support  # Other bits add where they would XOR, and so become immediates.
        return span(self.group, first), self._base + (self._own ^ twist) + (offset ^ twist)


def read_shared(shared: Value, layout: RegisterLayout, thread: Thread, number: Expr | None = None) -> Registers:
    """Registers that are loaded when they are first taken, which keeps their lives short."""
    number = thread.number if number is None else number
    access = _Access(shared, layout, thread.target.matrix_loads, thread[shared], number)

    def fetch(index: int) -> tuple[list[int], Expr]:
        indices, address = access.around(index)
        type_ = vector_type(len(indices), element_type(shared))
        if access.instruction:
            return indices, Expr(simt.MatrixLoad(address.value, access.instruction, type_).result)
        return indices, Expr(simt.SharedLoad(address.value, type_).result)

    return Registers(fetch)


@rule(tile.Load)
def _load(op: tile.Load, thread: Thread) -> Expr | Registers:
    if is_shared(op.source):
        return read_shared(op.source, register_layout(op.result), thread)
    return load_global(op, thread)


@rule(tile.LoadPart)
def _load_part(op: tile.LoadPart, thread: Thread) -> Expr:
    layout, (top, left), whole = register_layout(op.result), op.offsets, shape_of(op.source)
    grown = layout.resized(whole)
    inner = tuple(basis // layout.shape[1] * whole[1] + basis % layout.shape[1] for basis in layout.registers)
    return read_shared(op.source, replace(grown, registers=inner), thread).take(span(inner, top * whole[1] + left))


@rule(tile.Store)
def _store(op: tile.Store, thread: Thread) -> None:
    if not is_shared(op.destination):
        store_global(op, thread)
        return
    layout, held = register_layout(op.value), thread.registers(op.value)
    offered = thread.target.matrix_stores if all(layout.threads.bases) else ()  # A matrix store has no mask.
    access = _Access(op.destination, layout, offered, thread[op.destination], thread.number)
    storing = first_holder(layout, thread)
    for first in span([basis for basis in layout.registers if basis not in access.group]):
        indices, address = access.around(first)
        if access.instruction:
            simt.MatrixStore(held.take(indices).value, address.value, access.instruction)
        else:
            simt.SharedStore(held.take(indices).value, address.value, storing.value)
