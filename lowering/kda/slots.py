"""Which numbers name a state of a pool, and where decoding finds a sequence's state and leaves it."""

from collections.abc import Callable
from typing import TypeAlias

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.spec import Declaration
from trilith.language.arithmetic import Expr, clamp, where
from trilith.language.tiles import Buffer, as_index
from trilith.lowering.kda.chunks import Span

NO_SLOT = -1  # a box there reads as zeros and is never written

Buffers: TypeAlias = Callable[[Value], Buffer]


def slot_of(op: Declaration, slots: Value | None, buffer: Buffers, sequence: Expr, count: Expr) -> Expr:
    """The sequence's entry in `slots`, or NO_SLOT if that names none of `count` states. Without them, its number."""
    return sequence if slots is None else _checked(op, buffer(slots).read(sequence), count)


def first_slot(op: kda.Recurrent, buffer: Buffers, sequence: Expr) -> Expr:
    if op.slots is None:
        return sequence
    slots = buffer(op.slots)
    if not op.has_drafts:
        slot = slots.read(sequence)
    elif op.accepted is None:
        slot = slots.read(sequence, 0)
    else:
        slot = slots.read(sequence, clamp(as_index(buffer(op.accepted).read(sequence)), 1, slots.size(1)) - 1)
    return _checked(op, slot, buffer(op.initial_state).size(0))


def token_slot(op: kda.Recurrent, buffer: Buffers, sequence: Expr, first: Expr, token: Expr) -> Expr:
    """For the state after a draft token."""
    slots = buffer(op.slots)
    slot = _checked(op, slots.read(sequence, token), buffer(op.initial_state).size(0))
    return where((first != NO_SLOT) & (token < slots.size(1)), slot, NO_SLOT)


def last_slot(op: Declaration, span: Span, first: Expr) -> Expr:
    """A sequence without tokens leaves a pool alone."""
    return first if op.slots is None else where(span.stop > span.first, first, NO_SLOT)


def _checked(op: Declaration, slot: Expr, count: Expr) -> Expr:
    slot = as_index(slot)
    return where((slot >= 0) & (slot < count) & (slot != op.null_slot), slot, NO_SLOT)
