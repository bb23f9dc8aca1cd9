"""Decoding. A workgroup takes some channels of one sequence past its tokens.

A thread holds all of a channel's state, so nothing is overwritten before it has been read.
"""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Variable, clamp, loop, where
from trilith.language.tiles import Box, Buffer, as_index, stripe, transpose
from trilith.lowering.donation import destination, take_over
from trilith.lowering.host import Host, size
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.convolution.schedules import for_states
from trilith.lowering.kda.convolution.stretches import clear_rows
from trilith.lowering.kda.convolution.taps import Taps, advance, rows_of, store_rows
from trilith.lowering.kda.slots import NO_SLOT, slot_of
from trilith.lowering.rules import lowers


@lowers(kda.ConvolveUpdate)
def convolve_update(op: kda.ConvolveUpdate, host: Host) -> list[Value]:
    chunks, (_, channels, length) = Chunks(op.x, op.cu_seqlens), op.cache.type.shape
    schedule = for_states(host.target, channels, length)
    width, tiles = schedule.width, -(-channels // schedule.width)
    y, cache = destination(op, op.y, [size(op.x, 0), size(op.x, 1)], host), take_over(op, "cache", host)
    chunks.assert_entries(op, "cache" if op.slots is None else "slots", "accepted")

    with host.kernel("kda_convolve_update", schedule.workgroup, chunks.sequences * tiles) as kernel:
        span, channel = chunks.sequence(kernel, kernel.item // tiles), kernel.item % tiles * width
        x, out, states = kernel.buffer(op.x, 2), kernel.buffer(y, 2), kernel.buffer(cache)
        slot = slot_of(op, op.slots, kernel.buffer, span.sequence, states.size(0))
        slot = where(span.stop > span.first, slot, NO_SLOT)
        taps = Taps(kernel, op, channel, width)
        if op.accepted is None:
            state: _LatestInputs | _Drafts = _LatestInputs(states, slot, channel, width)
        else:
            accepted = clamp(as_index(kernel.buffer(op.accepted).read(span.sequence)), 1, op.most_drafts)
            state = _Drafts(states, slot, channel, width, taps.count, accepted)
        with loop(span.first, span.stop, carry=state.window) as row:
            place = [row, channel], [1, width]
            token = stripe(x.box(*place).load()).to(f32())
            result = taps.output([*state.window, token])
            if op.residual is not None:
                result += kernel.buffer(op.residual, 2).box(*place).load().to(f32())
            out.box(*place).store(where(slot == NO_SLOT, 0.0, result).to(out.element))
            state.append(token, row - span.first)
        state.finish()
        if op.cu_seqlens is not None:
            clear_outside(out, span, kernel.number(chunks.sequences), channel, width)
    return [y, cache]


def clear_outside(out: Buffer, span: Span, sequences: Expr, channel: Expr, width: int) -> None:
    """Zeroes the rows before the first packed sequence and after the last, if `span` is that sequence."""
    is_last = span.sequence + 1 == sequences
    clear_rows(out, 0, where(span.sequence == 0, span.first, 0), channel, width)
    clear_rows(out, span.stop, where(is_last, out.size(0), 0), channel, width)


class _LatestInputs:
    """A state that is loaded whole, moved on in registers, and stored whole."""

    def __init__(self, states: Buffer, slot: Expr, channel: Expr, width: int) -> None:
        length = states.value.type.shape[2]
        self._box = states.box([slot, channel, 0], [1, width, next_power_of_two(length)])
        self.window = [Variable(row) for row in rows_of(transpose(self._box.load()), length)]

    def append(self, token: Expr, number: Expr) -> None:
        advance(self.window, [token])

    def finish(self) -> None:
        if self.window:
            store_rows(self.window, self._box, across=True)


class _Drafts:
    """A state whose window starts at a column that the accepted count decides. Each token has a column of its own."""

    def __init__(self, states: Buffer, slot: Expr, channel: Expr, width: int, taps: int, accepted: Expr) -> None:
        self._states, self._corner, self._width = states, (slot, channel), width
        columns = [self._column(accepted - 1 + number).load((1, width)) for number in range(taps - 1)]
        self.window = [Variable(stripe(each).to(f32())) for each in columns]
        for number, each in enumerate(columns[1:]):
            self._column(number).store(each)

    def append(self, token: Expr, number: Expr) -> None:
        self._column(number + (len(self.window) - 1)).store(token.to(self._states.element))
        advance(self.window, [token])

    def finish(self) -> None:
        pass

    def _column(self, number: Expr | int) -> Box:
        return self._states.box([*self._corner, number], [1, self._width, 1])
