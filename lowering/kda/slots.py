"""Where decoding finds a sequence's state, and where it leaves it."""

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
    return checked(op, buffer(op.initial_state), slot)


def token_slot(op: kda.Recurrent, buffer: Buffers, sequence: Expr, first: Expr, token: Expr) -> Expr:
    """For the state after a draft token."""
    slots = buffer(op.slots)
    slot = checked(op, buffer(op.initial_state), slots.read(sequence, token))
    return where((first != NO_SLOT) & (token < slots.size(1)), slot, NO_SLOT)


def last_slot(op: kda.Recurrent, span: Span, first: Expr) -> Expr:
    """A sequence without tokens leaves a pool alone."""
    return first if op.slots is None else where(span.stop > span.first, first, NO_SLOT)


def checked(op: Declaration, pool: Buffer, slot: Expr) -> Expr:
    """A number from the op's `slots`, or NO_SLOT if it names no state."""
    slot = as_index(slot)
    return where((slot >= 0) & (slot < pool.size(0)) & (slot != op.null_slot), slot, NO_SLOT)
