"""How a tile of queries goes through its keys: along a range, or down a list of blocks.

The forward pass and the gradient of the queries take the same walks, and differ in what they do at each tile of keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd

from trilith.dialect.layout import Shape
from trilith.dialect.nsa import FORCED_BLOCKS, Scoring
from trilith.language.arithmetic import (
    Expr,
    Operand,
    Variable,
    ceil_div,
    clamp,
    lift,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from trilith.language.tiles import Box, Buffer, as_index, convert, iota, unsigned
from trilith.lowering.host import Host, KernelScope
from trilith.lowering.nsa.branch import Heads, Rows
from trilith.lowering.nsa.key_ranges import KeyRange
from trilith.lowering.nsa.pieces import Columns, Operands, Rings, pieces_of
from trilith.lowering.nsa.schedules import Schedule
from trilith.lowering.nsa.sequences import Queries, Span


@dataclass(frozen=True)
class Place:
    """The queries of one piece of work."""

    span: Span
    rows: Rows
    group: Expr


@dataclass(frozen=True)
class KeyTile:
    place: Place
    first: Expr  # within the sequence
    keys: int
    stop: Expr | None  # keys from here on read as zeros, whatever memory holds
    hide: Callable[[Variable, float], None]  # sets what a row must not see to the given value
    wanted: Expr | None = None  # whether this warp has a use for the tile, if most have none

    def fill(self, rings: Rings, buffer: Buffer) -> None:
        base = self.place.span.keys
        limits: dict[int, Operand] = {} if self.stop is None else {0: base + self.stop}
        corner = unsigned(base + self.first), self.place.group
        rings.fill(lambda piece: buffer.box([*corner, piece.start], [self.keys, 1, piece.width], limits), self.keys)


Step = Callable[[KeyTile], None]


class Resident:
    """A tile of queries, or of output gradients, that stays for the whole walk."""

    def __init__(self, buffer: Buffer, rows: Rows, width: int, slots: int) -> None:
        def box(piece: Columns) -> Box:
            return rows.vectors(buffer, piece.width, piece.start)

        self._rings = Rings(slots, rows.tokens * rows.heads, width, buffer.element) if slots else None
        self.pieces: Operands
        if self._rings is None:
            self.pieces = [convert(box(piece).load()) for piece in pieces_of(width)]
        else:
            self._rings.fill(box)
            self.pieces = self._rings.consume()

    def release(self) -> None:
        if self._rings is not None:
            self._rings.release()


class Sweep:
    """A tile's rows are a few tokens times the heads that share their keys, so they see nearly the same range."""

    def __init__(self, host: Host, op: Scoring, schedule: Schedule, pooled: bool = False) -> None:
        self._heads, self.schedule = Heads.of(op), schedule
        self._tile_heads = gcd(self._heads.group_size, schedule.rows)
        self._queries = Queries(host, op, schedule.rows // self._tile_heads, pooled)
        self.items = self._queries.count * (self._heads.queries // self._tile_heads)

    def enter(self, kernel: KernelScope) -> Place:
        heads, head_tiles = self._tile_heads, self._heads.queries // self._tile_heads
        span = self._queries.span(kernel, kernel.item // head_tiles)
        rows = Rows(span.first, self.schedule.rows // heads, kernel.item % head_tiles * heads, heads, {0: span.stop})
        return Place(span, rows, rows.head // self._heads.group_size)


class KeyTiles:
    """The tiles of one range: whole ones from `start` to `tail`, and there a short one if keys are left."""

    def __init__(self, place: Place, key_range: KeyRange, keys: int, tail_keys: int = 0) -> None:
        self._place, self._key_range, self.keys, self._tail_keys = place, key_range, keys, tail_keys
        self.start = lift(0) if key_range.first_key is None else maximum(key_range.first_key(place.span.position), 0)
        self._stop = key_range.stop_key(place.span.last_position)
        self.tail = self.start + ceil_div(maximum(self._stop - self.start - tail_keys, 0), keys) * keys

    def tile(self, key: Expr, keys: int | None = None) -> KeyTile:
        span, rows, first_key, stop_key = (
            self._place.span,
            self._place.rows,
            self._key_range.first_key,
            self._key_range.stop_key,
        )
        shape: Shape = rows.tokens * rows.heads, keys or self.keys

        def hide(scores: Variable, hidden: float) -> None:
            positions, columns = span.position + iota((shape[0], 1), 0) // rows.heads, iota(shape, 1)
            with when(key + shape[1] > stop_key(span.position), carry=[scores]):
                scores.set(where(columns < stop_key(positions) - key, scores, hidden))
            if first_key is not None:
                with when(key < first_key(span.last_position), carry=[scores]):
                    scores.set(where(columns >= first_key(positions) - key, scores, hidden))

        return KeyTile(self._place, key, shape[1], self._stop, hide)

    def visit_tail(self, step: Step, carry: Sequence[Variable]) -> None:
        if self._tail_keys:
            with when(self.tail < self._stop, carry=carry):
                step(self.tile(self.tail, self._tail_keys))

    def visit(self, step: Step, carry: Sequence[Variable]) -> None:
        with loop(self.start, self.tail, self.keys, carry=carry) as key:
            step(self.tile(key))
        self.visit_tail(step, carry)


class Lists:
    """One workgroup serves one token, and the heads that share its list of blocks."""

    def __init__(self, host: Host, op: Scoring, schedule: Schedule, skip_forced: bool) -> None:
        """With `skip_forced` the list is ascending and uncut, so its other blocks are whole and lie in its middle."""
        self._op, self._heads, self.schedule, self._skip_forced = op, Heads.of(op), schedule, skip_forced
        self._head_tiles = -(-self._heads.group_size // schedule.rows)
        self._queries = Queries(host, op, tokens=1)
        self.items = self._queries.count * (self._heads.groups * self._head_tiles)

    def enter(self, kernel: KernelScope) -> Place:
        """Groups change slowest, so that the keys and values in use at one time fit the L2 cache."""
        number, tokens = kernel.item // self._head_tiles, kernel.number(self._queries.count)
        group, span = number // tokens, self._queries.span(kernel, number % tokens)
        group_size, heads = self._heads.group_size, self.schedule.rows
        first_head = group * group_size + kernel.item % self._head_tiles * heads
        ragged: dict[int, Operand] = {1: (group + 1) * group_size} if group_size % heads else {}
        return Place(span, Rows(span.first, 1, first_head, heads, ragged), group)

    def visit(self, kernel: KernelScope, place: Place, step: Step, carry: Sequence[Variable]) -> None:
        op, keys, token, position = self._op, self.schedule.keys, place.span.first, place.span.last_position
        parts, lists = -(-op.block_size // keys), kernel.buffer(op.block_indices, 2)
        first, stop = 0, lift(op.slots)
        if self._skip_forced:
            first, stop = 1, minimum(maximum(position, 0) // op.block_size + 1, op.slots) - (FORCED_BLOCKS - 1)
        elif op.block_counts is not None:
            stop = clamp(as_index(kernel.buffer(op.block_counts, 2).read(token, place.group)), 0, op.slots)
        with loop(first * parts, stop * parts, carry=carry) as number:
            block = as_index(lists.read(token, place.group, number // parts))
            key = block * op.block_size + number % parts * keys
            if self._skip_forced and op.block_size % keys == 0:
                step(KeyTile(place, key, keys, None, lambda scores, hidden: None))
                return
            listed = (position >= 0) & (block >= 0) & (block <= position // op.block_size)
            visible = where(listed, minimum((block + 1) * op.block_size, position + 1) - key, 0)

            def hide(scores: Variable, hidden: float) -> None:
                with when(visible < keys, carry=[scores]):
                    scores.set(where(iota((self.schedule.rows, keys), 1) < visible, scores, hidden))

            step(KeyTile(place, key, keys, key + visible, hide))
