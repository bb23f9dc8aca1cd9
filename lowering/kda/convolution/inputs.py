"""Reading a sequence's rows, and its state where they run out. No row of another sequence is ever loaded."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Operand, Variable, where
from trilith.language.tiles import Box, prefetching_loop, stripe
from trilith.lowering.host import KernelScope
from trilith.lowering.kda.chunks import Span


class Strip:
    """`width` channels of one sequence, from `channel` on. Its state is at `slot`, or else at its own number."""

    def __init__(self, kernel: KernelScope, whole: Span, channel: Expr, width: int, slot: Expr | None = None) -> None:
        self.whole, self.channel, self.width = whole, channel, width
        self._slot = whole.sequence if slot is None else slot
        self._buffer = cache(kernel.buffer)  # or each row would add an argument to the kernel

    def box(self, tokens: Value, row: Expr, rows: int, stop: Operand) -> Box:
        return self._buffer(tokens, 2).sequence_box([row, self.channel], [rows, self.width], stop)

    def row(self, tokens: Value, row: Expr) -> Expr:
        """Zeros outside the sequence."""
        stop = where(row >= self.whole.first, self.whole.stop, 0)
        return stripe(self.box(tokens, row, 1, stop).load()).to(f32())

    def columns(self, states: Value, first: Operand, count: int) -> Box:
        return self._buffer(states).box([self._slot, self.channel, first], [1, self.width, count])

    def column(self, states: Value, number: Operand) -> Expr:
        """Of the sequence's state, as a row. Zeros outside it."""
        return stripe(self.columns(states, number, 1).load((1, self.width))).to(f32())

    def inputs_before(self, op: kda.Convolving, row: Expr, count: int) -> list[Expr]:
        places = [row - back for back in range(count, 0, -1)]
        tokens = [self.row(op.x, each) for each in places]
        if op.initial_state is None:
            return tokens
        shift = op.initial_state.type.shape[2] - self.whole.first
        pairs = zip(places, tokens, strict=True)
        return [where(at < self.whole.first, self.column(op.initial_state, at + shift), token) for at, token in pairs]

    def walk(
        self, tensors: Sequence[Value], first: Expr, count: Expr, stop: Expr, rows: int, carry: Sequence[Variable]
    ) -> AbstractContextManager[tuple[Expr, list[Expr]]]:
        """A loop over `count` rows from `first` on, with a tile of each tensor. Rows from `stop` on are zeros."""
        return prefetching_loop(
            0, count, rows, lambda done: [self.box(each, first + done, rows, stop) for each in tensors], carry
        )
