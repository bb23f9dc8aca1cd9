"""Storing the convolution's states, in each form that their buffer may have."""

from collections.abc import Sequence
from typing import TypeAlias

from trilith.dialect import kda
from trilith.dialect.layout import next_power_of_two
from trilith.language.arithmetic import Expr, Operand, lift, minimum, where
from trilith.language.tiles import Box, Shared, concat, full, iota, stripe
from trilith.lowering.host import KernelScope
from trilith.lowering.kda.drafts.sequences import Drafts
from trilith.lowering.kda.slots import NO_SLOT

State: TypeAlias = Sequence[Expr]  # rows of f32, oldest first

_NOWHERE = -1  # a place that a scatter skips


class Windows:
    """Of `width` channels. With the channels last, each row is stored as it is."""

    def __init__(self, op: kda.ConvolveDrafts, kernel: KernelScope, drafts: Drafts, channel: Expr, width: int) -> None:
        self._op, self._kernel, self._drafts, self._channel, self._width = op, kernel, drafts, channel, width
        self._element = op.states.type.element_type
        self._start()

    def _start(self) -> None:
        self._buffer = self._kernel.buffer(self._op.states)

    def store(self, first: Expr, states: Sequence[State]) -> None:
        """Those of the tokens from `first` on."""
        for number, state in enumerate(states):
            place = self._drafts.row_for(first + number), first + number
            for column, row in enumerate(state):
                self._buffer.box([*place, column, self._channel], [1, 1, 1, self._width]).store(row.to(self._element))

    def finish(self) -> None:
        pass


class ChannelsFirst(Windows):
    """The channels' few columns lie one after another. They are put in that order in shared memory, to move wide."""

    def _start(self) -> None:
        self._buffer, self._columns = self._kernel.buffer(self._op.states, 1, 1, 2), self._op.states.type.shape[3]
        self._extent = next_power_of_two(self._width * self._columns)
        self._staged = Shared.allocate((self._extent, 1), self._element)
        self._staged.T.store(self._initial())

    def store(self, first: Expr, states: Sequence[State]) -> None:
        for number, state in enumerate(states):
            self._put(state, 0, len(state))
            self._box(self._drafts.row_for(first + number), first + number).store(self._staged.T.load())

    def _initial(self) -> Expr:
        return full((1, self._extent), 0.0).to(self._element)

    def _put(self, rows: Sequence[Expr], first: Operand, stop: Operand) -> None:
        """As the columns from `first` on, but not from `stop` on."""
        tile = stripe(concat([*rows, *rows][: next_power_of_two(len(rows))], 0))
        columns = iota((tile.shape[0], 1), 0) + first
        places = iota((1, self._width), 1) * self._columns + columns
        is_kept = columns < minimum(stop, lift(first) + len(rows))
        self._staged.scatter(where(is_kept, places, _NOWHERE), tile.to(self._element))

    def _box(self, row: Expr, token: Operand) -> Box:
        first, stop = (each * self._columns for each in (self._channel, self._channel + self._width))
        return self._buffer.box([row, token, first], [1, 1, self._extent], {2: stop})


class Sliding(ChannelsFirst):
    """Each token adds one column. A sequence too short to fill them all starts from what the buffer holds."""

    def store(self, first: Expr, states: Sequence[State]) -> None:
        older = states[0][:-1]
        stop = minimum(self._drafts.length, self._op.draft_count) + len(older)
        self._put([*older, *(each[-1] for each in states)], first, stop)

    def finish(self) -> None:
        self._box(self._drafts.row_for(lift(0)), 0).store(self._staged.T.load())

    def _initial(self) -> Expr:
        return self._box(where(self._drafts.length < self._op.draft_count, self._drafts.row, NO_SLOT), 0).load()


FORMS = {"channels_last": Windows, "channels_first": ChannelsFirst, "sliding": Sliding}
