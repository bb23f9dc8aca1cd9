"""Cutting the rows into equal stretches, so that workgroups have equal work wherever the sequences begin and end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from trilith.dialect import kda
from trilith.language.arithmetic import Expr, Operand, Variable, ceil_div, clamp, lift, loop, maximum, minimum, when
from trilith.language.tiles import Buffer, full, unsigned
from trilith.lowering.cuts import boundary, last_at_most
from trilith.lowering.host import KernelScope, multiprocessors, size
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.convolution.schedules import WalkSchedule


@dataclass(frozen=True)
class Stretch:
    """Some rows of the channels from `channel` on."""

    number: Expr
    first: Expr
    stop: Expr
    channel: Expr


class Stretches:
    """`count` for each tile of channels: as many as the chip holds at once, within the schedule's bounds."""

    def __init__(self, op: kda.Convolving, schedule: WalkSchedule) -> None:
        self.chunks, self._op, self._width = Chunks(op.x, op.cu_seqlens), op, schedule.width
        self._rows, self._tiles = size(op.x, 0) * size(op.x, 1), -(-op.x.type.shape[2] // schedule.width)
        self._token_count = size(op.x, 1)
        places = maximum(multiprocessors() * schedule.workgroup.resident // self._tiles, 1)
        steps = clamp(ceil_div(self._rows, places * schedule.rows), schedule.least_steps, schedule.most_steps)
        self._length = steps * schedule.rows
        self.count = ceil_div(self._rows, self._length)
        self.items = self.count * self._tiles

    def own(self, kernel: KernelScope) -> Stretch:
        number, length = kernel.item // self._tiles, kernel.number(self._length)
        first = number * length
        stop = first + minimum(kernel.number(self._rows) - first, length)
        return Stretch(number, first, stop, kernel.item % self._tiles * self._width)

    @contextmanager
    def sequences(
        self, kernel: KernelScope, stretch: Stretch, carry: Sequence[Variable] = ()
    ) -> Iterator[tuple[Span, Expr, Expr]]:
        """A loop over the sequences that have rows in the stretch. It gives each whole, and the ends of those rows."""
        earliest, latest = (self._sequence_at(kernel, row) for row in (stretch.first, stretch.stop - 1))
        with loop(earliest, latest + 1, carry=carry) as number:
            whole = self.chunks.sequence(kernel, number)
            first, stop = unsigned(maximum(whole.first, stretch.first)), minimum(whole.stop, stretch.stop)
            with when(first < stop, carry=carry):
                yield whole, first, stop

    def clear_outside(self, kernel: KernelScope, stretch: Stretch, buffer: Buffer) -> None:
        """Zeroes the stretch's rows before the first packed sequence and after the last."""
        if self._op.cu_seqlens is not None:
            edges, rows = kernel.buffer(self._op.cu_seqlens), kernel.number(self._rows)
            start, end = (boundary(edges, number, rows) for number in (lift(0), edges.size(0) - 1))
            clear_rows(buffer, stretch.first, minimum(start, stretch.stop), stretch.channel, self._width)
            clear_rows(buffer, maximum(end, stretch.first), stretch.stop, stretch.channel, self._width)

    def _sequence_at(self, kernel: KernelScope, row: Expr) -> Expr:
        length = kernel.number(self._token_count)
        if self._op.cu_seqlens is None:
            return row // length
        edges = kernel.buffer(self._op.cu_seqlens)
        return last_at_most(row, edges.size(0) - 1, lambda each: boundary(edges, each, length))


def clear_rows(buffer: Buffer, first: Operand, stop: Operand, channel: Expr, width: int) -> None:
    with loop(first, stop) as row:
        buffer.box([row, channel], [1, width]).store(full((1, width), 0.0).to(buffer.element))
