"""Storing the convolution's states, in each form that their buffer may have. A state is a list of rows of f32."""

from collections.abc import Sequence

from trilith.dialect import kda
from trilith.dialect.layout import next_power_of_two
from trilith.language.arithmetic import Expr, Operand, lift, where
from trilith.language.tiles import Box, Buffer, full, iota
from trilith.lowering.host import KernelScope
from trilith.lowering.kda.drafts.sequences import Drafts
from trilith.lowering.kda.slots import NO_SLOT
from trilith.lowering.kda.staging import shared

_NOWHERE = -1  # a place that a scatter skips


class Windows:
    """With the channels last, each row is stored as it is. `first` is the pool's state."""

    def __init__(
        self, op: kda.ConvolveDrafts, kernel: KernelScope, drafts: Drafts, channel: Expr, first: Sequence[Expr]
    ) -> None:
        self._states, self._drafts, self._channel = drafts.buffer(op.states), drafts, channel

    def store(self, token: Expr, state: Sequence[Expr]) -> None:
        for column, row in enumerate(state):
            box = self._states.box([self._drafts.row_for(token), token, column, self._channel], [1, 1, *row.shape])
            box.store(row.to(self._states.element))

    def finish(self) -> None:
        pass


class ChannelsFirst(Windows):
    def __init__(
        self, op: kda.ConvolveDrafts, kernel: KernelScope, drafts: Drafts, channel: Expr, first: Sequence[Expr]
    ) -> None:
        self._drafts = drafts
        self._run = _Run(kernel.buffer(op.states, 1, 1, 2), channel, first[0].shape[1], len(first))
        self._column = shared(full((self._run.extent, 1), 0.0).to(op.states.type.element_type))

    def store(self, token: Expr, state: Sequence[Expr]) -> None:
        for column, row in enumerate(state):
            self._column.scatter(self._run.places(column), row.to(self._column.element))
        self._run.box(self._drafts.row_for(token), token).store(self._column.load())


class Sliding(Windows):
    """Each token adds one column. A sequence too short to fill them all starts from what the buffer holds."""

    def __init__(
        self, op: kda.ConvolveDrafts, kernel: KernelScope, drafts: Drafts, channel: Expr, first: Sequence[Expr]
    ) -> None:
        self._drafts, self._count = drafts, op.draft_count
        self._run = _Run(kernel.buffer(op.states, 1, 1, 2), channel, first[0].shape[1], op.states.type.shape[3])
        old = self._run.box(where(drafts.length < self._count, drafts.row, NO_SLOT), 0)
        self._column = shared(old.load((self._run.extent, 1)))
        for column, row in enumerate(first[1:]):
            self._column.scatter(self._run.places(column), row.to(self._column.element))

    def store(self, token: Expr, state: Sequence[Expr]) -> None:
        is_kept = (token < self._drafts.length) & (token < self._count)
        places = self._run.places(token + (len(state) - 1))
        self._column.scatter(where(is_kept, places, _NOWHERE), state[-1].to(self._column.element))

    def finish(self) -> None:
        self._run.box(self._drafts.row_for(lift(0)), 0).store(self._column.load())


class _Run:
    """The few columns of `width` channels, which lie one after another. Joined in shared memory, they move wide."""

    def __init__(self, states: Buffer, channel: Expr, width: int, columns: int) -> None:
        self._states, self._channel, self._width, self._columns = states, channel, width, columns
        self.extent = next_power_of_two(width * columns)

    def places(self, column: Operand) -> Expr:
        return iota((1, self._width), 1) * self._columns + column

    def box(self, row: Expr, token: Operand) -> Box:
        first, stop = (each * self._columns for each in (self._channel, self._channel + self._width))
        return self._states.box([row, token, first], [1, 1, self.extent], {2: stop})


FORMS = {"channels_last": Windows, "channels_first": ChannelsFirst, "sliding": Sliding}
