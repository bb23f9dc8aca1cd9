"""Tickets, flags, and discarding what has been handed over."""

from math import prod

from trilith.dialect import simt, tile
from trilith.dialect.definition import Value
from trilith.dialect.layout import LinearMap, log2
from trilith.dialect.scalars import element_bytes, integer
from trilith.dialect.tile.flags import LINE_BYTES
from trilith.language.arithmetic import Expr, compare, lift
from trilith.lowering.simt.boxes import BoxAccess
from trilith.lowering.simt.registers import element_at, span
from trilith.lowering.simt.thread import Thread, rule, uniform
from trilith.passes.base import PassError


def _flag(op: tile.RaiseFlag | tile.AwaitFlag, thread: Thread, wanted: Expr) -> tuple[Value, Value, Value]:
    memory, place = thread.signature.buffers[op.flags], thread[op.place]
    offset, valid = place.to(integer(64)) * memory.element_bytes, compare("below", place, memory.sizes[0]) & wanted
    return memory.pointer, offset.value, valid.value


@rule(tile.RaiseFlag)
def _raise_flag(op: tile.RaiseFlag, thread: Thread) -> None:
    simt.FlagRaise(*_flag(op, thread, thread.number == 0))


@rule(tile.AwaitFlag)
def _await_flag(op: tile.AwaitFlag, thread: Thread) -> None:
    simt.FlagWait(*_flag(op, thread, lift(True)))
    simt.GlobalProxyFence()


@rule(tile.Ticket)
def _ticket(op: tile.Ticket, thread: Thread) -> Expr:
    if op.offset == tile.UNPLACED:
        raise PassError(op, "has no offset: run tile-allocate first")
    one, is_first, address = lift(1).broadcast([1]), (thread.number == 0).value, lift(op.offset).value
    flags, start = thread.signature.buffers[op.flags].pointer, lift(0, integer(64)).value
    simt.SharedStore(simt.AtomicAdd(one.value, flags, start, is_first, one.type).result, address, is_first)
    simt.Barrier(0, thread.warps * thread.target.lanes)
    return uniform(element_at(Expr(simt.SharedLoad(address, one.type).result), 0))


@rule(tile.Discard)
def _discard(op: tile.Discard, thread: Thread) -> None:
    """Consecutive threads take consecutive lines."""
    view, bits = tile.view_of(op.box), log2(thread.warps * thread.target.lanes)
    line = LINE_BYTES // element_bytes(view.buffer.type)
    lines = tuple(line << bit for bit in range(log2(prod(view.extents) // line)))
    box, has_line = BoxAccess(view, LinearMap(lines[:bits]), thread), thread.number < 2 ** len(lines)
    for index in span(lines[bits:]):
        offset, valid = box.element(index)
        simt.Discard(box.pointer, offset.value, (valid if len(lines) >= bits else valid & has_line).value)
