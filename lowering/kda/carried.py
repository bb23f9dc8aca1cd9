"""What the forward and the backward scan share: a state, or its gradient, that stays in registers through the chunks.

A workgroup holds some of the value width, and holds it transposed: a row for each value and a column for each key
channel. Each product then takes its left operand from the registers of the one before, and its right operand straight
from a copied tile, so nothing on the serial path goes through shared memory.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK, Scanning
from trilith.dialect.layout import Shape
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Variable, lift, loop, where
from trilith.language.tiles import (
    Box,
    Buffer,
    Shared,
    full,
    iota,
    reduce,
    rematerialize,
    reshape,
    transpose,
    uniform,
    unsigned,
)
from trilith.lowering.host import Host, KernelScope
from trilith.lowering.kda.attempts import Attempt
from trilith.lowering.kda.chunk_units import RowUnits, beside, query_unit, solver_unit
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.handover import Handover
from trilith.lowering.kda.products import Product, Products, Tile
from trilith.lowering.kda.schedules import ScanSchedule
from trilith.lowering.kda.segments import Segments
from trilith.lowering.kda.staging import Feeds, in_rows, shared, transposed_in_rows
from trilith.lowering.kda.undecayed import TokenDecays, Undecayed
from trilith.lowering.kda.units import Unit, magnitude

_TMA_ROW = 4  # f32 numbers in the shortest one


@dataclass(frozen=True)
class StateSlice:
    """One workgroup's part of a scan: the rows from `value` on of one head's state, through a sequence or a segment."""

    number: Expr  # of the sequence or the segment
    span: Span
    whole: Span  # the sequence
    head: Expr
    value: Expr


@dataclass(frozen=True)
class StateSlices:
    """All the slices of states that have `rows` rows."""

    schedule: ScanSchedule
    pieces: Chunks | Segments
    heads: int
    rows: int

    @property
    def count(self) -> Expr:
        pieces = self.pieces.sequences if isinstance(self.pieces, Chunks) else self.pieces.count
        return pieces * (self.heads * self.per_head)

    def at(self, kernel: KernelScope, item: Expr) -> StateSlice:
        number, head = item // (self.heads * self.per_head), item // self.per_head % self.heads
        if isinstance(self.pieces, Chunks):
            span = whole = self.pieces.sequence(kernel, number)
        else:
            span, whole = self.pieces.segment(kernel, number)
        return StateSlice(number, span, whole, head, item % self.per_head * self.schedule.values)

    @property
    def per_head(self) -> int:
        return -(-self.rows // self.schedule.values)


class StateBox:
    """A tile of one state in a buffer of either layout, seen V first."""

    def __init__(self, states: Buffer, v_first: bool, place: tuple[Expr, Expr, Expr, Expr | int], shape: Shape) -> None:
        number, head, value, channel = place
        self._v_first, self._element = v_first, states.element
        if v_first:
            self._box = states.box([number, head, value, channel], [1, 1, *shape])
        else:
            self._box = states.box([number, head, channel, value], [1, 1, *shape[::-1]])

    def load(self) -> Expr:
        return (self._box.load() if self._v_first else transpose(self._box.load())).to(f32())

    def store(self, tile: Expr) -> None:
        self._box.store((tile if self._v_first else transpose(tile)).to(self._element))

    def store_in_rows(self, tile: Expr) -> None:
        """For a state that is stored often enough to be worth wide accesses."""
        self._box.store((in_rows if self._v_first else transposed_in_rows)(tile.to(self._element)))


@dataclass(frozen=True)
class Chunk:
    """The tiles of a scan's operands, with a row for each token from `row` on. A scan opens only those that it has."""

    row: Expr
    values: Tile  # or the output's gradient
    queries: Mapping[int, Tile]  # by the first channel of each part of the state
    read_keys: Mapping[int, Tile]
    write_keys: Mapping[int, Tile]
    scores: Tile
    solver: Tile
    remainder: Tile
    inverse: Tile


class Carried:
    """The slice of the kernel's item, in parts of the key width. `op` has the operands that `kda.prepare` gives."""

    def __init__(self, op: Any, slices: StateSlices, host: Host, kernel: KernelScope, attempt: Attempt) -> None:
        self._attempt = attempt
        self._op, self._slices, self._kernel, self._schedule = op, slices, kernel, slices.schedule
        self._buffer = cache(kernel.buffer)  # or each part would add arguments to the kernel
        self._element, self._feeds = op.read_keys.type.element_type, Feeds()
        self._shape, key_width = (self._schedule.values, self._schedule.channels), op.read_keys.type.shape[3]
        self._parts = {channel: Variable(full(self._shape, 0.0)) for channel in range(0, key_width, self._shape[1])}
        self._products = Products(self._schedule, self._schedule.overlaps_at(key_width))
        self._next_decays: Variable | None = None
        self.size: Expr | None = None  # after a scan on trial: the mean magnitude of the state, as a tile
        self._query_norms = beside(host, kernel, op.queries) if "queries" in op.declared else None
        self._top_strengths = beside(host, kernel, op.solver)
        self._firsts = FirstDecays.beside(host, op.decays)
        self._undecayed = Undecayed.of(host, op.decays)
        self._handover = Handover.of(host, op.decays) if isinstance(op, Scanning) else None
        self.slice = slices.at(kernel, kernel.item)

    @property
    def parts(self) -> dict[int, Variable]:
        """By their first channels."""
        return self._parts

    @property
    def shape(self) -> Shape:
        """Of a part."""
        return self._shape

    def move_to(self, slices: StateSlices) -> None:
        """The same rows of the state go on through another span."""
        rematerialize()
        self._slices, self.slice = slices, slices.at(self._kernel, uniform(self._kernel.item))

    def box(self, states: Value, v_first: bool, number: Expr, channel: int) -> StateBox:
        place = number, self.slice.head, self.slice.value, channel
        return StateBox(self._buffer(states), v_first, place, self._shape)

    def rows(self, tokens: Value, row: Expr) -> Box:
        """Of a tensor that has the value width, the slice's columns of the chunk at `row`."""
        return self.slice.span.box(self._buffer(tokens, 2), self.slice.head, self.slice.value, self._shape[0], row)

    def store_rows(self, tokens: Value, row: Expr, transposed: Expr) -> None:
        self.rows(tokens, row).store(transposed_in_rows(transposed))

    def load(self, states: Value, v_first: bool, number: Expr) -> None:
        for channel, part in self._parts.items():
            part.set(self.box(states, v_first, number, channel).load())

    def store(self, states: Value, v_first: bool, number: Expr) -> None:
        for channel, part in self._parts.items():
            self.box(states, v_first, number, channel).store(part)

    def decay_by_first_token(self, span: Span | None = None) -> None:
        """If the prepared tiles leave that out: for an initial state, or its gradient. The span is the sequence."""
        if self._firsts:
            for channel, part in self._parts.items():
                part.set(self._firsts.applied(self._kernel, part, span or self.slice.whole, self.slice.head, channel))

    def store_units(self, units: RowUnits, row: Expr, unit: Unit) -> None:
        column = full((self._shape[0], 1), 1.0) if unit.value is None else unit.value
        place = self.slice.span.number_at(row), self.slice.head, self.slice.value
        self._buffer(units.buffer).box(place, [1, 1, self._shape[0]]).store(transpose(column))

    def set_identity(self, first_row: int) -> None:
        """The state has zeros above that row."""
        for channel, part in self._parts.items():
            diagonal = iota(self._shape, 0) + (self.slice.value - first_row - channel)
            part.set(where(iota(self._shape, 1) == diagonal, 1.0, 0.0))

    def skip_if(self, condition: Expr) -> None:
        """The scan then takes no chunk."""
        span = self.slice.span
        self.slice = replace(self.slice, span=replace(span, stop=where(condition, 0, span.stop)))

    @contextmanager
    def _scanning(self) -> Iterator[Span]:
        """Goes around the loop over the chunks. No register holds the slice through it: it is found again after."""
        if self._op.cu_seqlens is not None:
            self.slice = replace(self.slice, span=self.slice.span.warp_uniform())
        if self._handover:
            self._kernel.start_beside(self._handover.scans * self._slices.per_head)
        yield self.slice.span
        self.move_to(self._slices)
        if self._attempt.is_on_trial:
            means = self._mean_magnitudes()
            self.size = reduce(shared(means).T.load(), "sum") * (1 / means.shape[0])
            self._attempt.report(self._kernel, self.size)

    def _mean_magnitudes(self) -> Expr:
        """Of each row, for an attempt on trial. They are infinite if it has ignored a unit of the prepared tiles."""
        span, width = self.slice.span, self._op.read_keys.type.shape[3]
        means = Variable(magnitude(*self._parts.values()) * (1 / width))
        if self._query_norms is not None and self._top_strengths is not None:
            stop, step = span.number + span.chunk_count, means.shape[0]
            with loop(span.number, stop, step, carry=[means]) as number:
                for sizes, unit_of in ((self._query_norms, query_unit), (self._top_strengths, solver_unit)):
                    found = sizes.box([unsigned(number), self.slice.head], [step, 1], {0: stop}).load()
                    means.set(where(unit_of(found) * lift(1.0) == 1.0, means, math.inf))
        return means

    def _solve(self, left: Expr | Shared, solver: Tile, remainder: Tile) -> Product:
        """The product with the solver, and with what its rounding left, if the op has that."""
        correction = None if self._op.remainder is None else self._products(left, remainder)
        return self._products(left, solver, correction)

    def _solver_unit(self, row: Expr) -> Unit:
        if self._top_strengths is None or not self._attempt.in_units:
            return Unit()
        return solver_unit(self._top_strengths.read(self.slice.span.number_at(row), self.slice.head))

    def _query_norm(self, row: Expr) -> Expr | None:
        """The largest in the chunk, if the queries and the scores are in a unit and this attempt minds that."""
        if self._query_norms is None or not self._attempt.in_units:
            return None
        return self._query_norms.read(self.slice.span.number_at(row), self.slice.head)

    def _decay_box(self, row: Expr, channel: int) -> Box:
        place = self.slice.span.number_at(row), self.slice.head, channel
        return self._buffer(self._op.decays).box(place, [1, 1, self._shape[1]])

    def _to_carry(self, first_row: Expr) -> list[Variable]:
        """The parts and, beside a producer, the decays that are needed next.

        Those may not be there yet if they are handed over, and a second attempt has no registers for them.
        """
        if (
            not self._schedule.workgroup.producer_registers
            or self._handover
            or self._undecayed
            or self._attempt.is_second
        ):
            return [*self._parts.values()]
        self._next_decays = Variable(self._decay_box(first_row, 0).load())
        return [*self._parts.values(), self._next_decays]

    def _decayed(self, row: Expr, channel: int) -> Expr:
        """A part of the state. Decays that come early wait in registers, or else in shared memory."""
        part = self._parts[channel]
        if self._undecayed:
            return part * self._whole_decay
        if self._next_decays is not None:
            return part * self._next_decays
        box = self._decay_box(row, channel)
        if not self._schedule.depth:
            return part * box.load()
        # TMA cannot copy a tile of one row.
        shape = (self._shape[1] // _TMA_ROW, _TMA_ROW) if self._schedule.workgroup.producer_registers else None
        with self._feeds.of("decays", self._schedule.depth, box, shape).opened(box) as copy:
            return part * (copy.load() if shape is None else reshape(copy.load(), (1, self._shape[1])))

    def _token_decays(self, row: Expr) -> TokenDecays:
        """Those that the chunk's tiles lack. This goes before `_decayed`."""
        if not self._undecayed:
            return TokenDecays()
        box = self._buffer(self._op.decays).box([self.slice.span.number_at(row), self.slice.head, 0], [1, 1, 2 * CHUNK])
        feed = self._feeds.of("decays", self._schedule.depth, box, (2 * CHUNK // _TMA_ROW, _TMA_ROW))
        decays = TokenDecays(feed.open(box), feed.close)
        self._whole_decay = decays.whole()
        return decays

    def _decays_after(self, row: Expr, channel: int, step: int) -> Callable[[], None]:
        """What to call once a part has decayed. It loads those that are needed next, if they wait in registers."""

        def load() -> None:
            if self._next_decays is not None:
                following = channel + self._shape[1]
                place = (row, following) if following in self._parts else (row + step, 0)
                self._next_decays.set(self._decay_box(*place).load())

        return load

    def _chunk(self, row: Expr) -> Chunk:
        if self._handover:
            self._handover.wait(self._kernel, self.slice.whole, row, self.slice.head)
        queries, read_keys, write_keys = (
            {channel: self._tile(name, row, channel, self._shape[1]) for channel in self._parts}
            for name in ("queries", "read_keys", "write_keys")
        )
        values = self._tile("v" if "v" in self._op.declared else "d_output", row, None, self._shape[0])
        pairs = (self._tile(name, row, 0, CHUNK) for name in ("scores", "solver", "remainder", "inverse"))
        return Chunk(row, values, queries, read_keys, write_keys, *pairs)

    def _tile(self, name: str, row: Expr, column: int | None, columns: int) -> Tile:
        """With no `column`, it has the slice's values."""
        shares = name == "remainder" and self._schedule.shares_rings and self._op.inverse is not None
        feed = "scores" if shares else name

        def open_() -> Shared:
            source, head = self._undecayed.source(name, self.slice.head) if self._undecayed else (name, self.slice.head)
            operand, start = getattr(self._op, source), self.slice.value if column is None else column
            box = self.slice.span.box(self._buffer(operand, 2), head, start, columns, row)
            copy = self._feeds.of(feed, self._schedule.depth, box).open(box)
            if self._handover and operand in self._handover.read_once and self._slices.per_head == 1:
                box.discard()
            return copy

        return Tile(open_, lambda: self._feeds[feed].close())
