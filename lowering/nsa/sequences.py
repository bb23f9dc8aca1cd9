"""From the number of a piece of work to its place in a sequence, for batches and for packed sequences alike.

Kernels see batch and length as one axis of rows. Boundaries come from a tensor and so are never trusted: they are
clamped to the buffers. Rows outside every packed sequence count as sequences that have no keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trilith.dialect.arithmetic import Expr, Variable, ceil_div, clamp, loop, maximum, minimum, where
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.tile.builder import Buffer, as_index, full, reduce, running_sum
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, index, size


def last_at_most(bound: Expr, count: Expr, ascending: Callable[[Expr], Expr]) -> Expr:
    """By bisection, the last of `count` places at which `ascending` is at most `bound`; 0 if there is none."""
    bits = where(count <= 1 << 4, 4, where(count <= 1 << 8, 8, where(count <= 1 << 16, 16, 30)))
    found, stride = Variable(0), Variable(where(bits > 0, 1, 0) << (bits - 1))
    with loop(0, bits, carry=[found, stride]):
        probe = minimum(found + stride, count - 1)
        found.set(where(ascending(probe) <= bound, probe, found))
        stride.set(stride >> 1)
    return found.snapshot()


def boundary(boundaries: Buffer, number: Expr, rows: Expr) -> Expr:
    return clamp(as_index(boundaries.read(number)), 0, rows)


def pooled_starts(host: Host, boundaries: Value, rows: Expr, block_size: int) -> Value:
    """For each packed sequence, and for the end, how many pooled entries come before it."""

    def build() -> Value:
        starts = allocate(ir.MemRefType.get(boundaries.type.shape, integer(32)), [size(boundaries, 0)])
        chunk = host.target.lanes
        with host.kernel("nsa_pooled_starts", Workgroup(warps=1), index(1)) as kernel:
            edges, out, limit = kernel.buffer(boundaries), kernel.buffer(starts), kernel.number(rows)
            before = Variable(full((1, 1), 0))
            with loop(0, edges.size(0), chunk, carry=[before]) as first:
                low, high = (clamp(as_index(edges.box([first + step], [chunk]).load()), 0, limit) for step in (0, 1))
                entries = ceil_div(maximum(high - low, 0), block_size)
                out.box([first], [chunk]).store(before + running_sum(entries) - entries)
                before.set(before + reduce(entries, "sum"))
        return starts

    return host.once((pooled_starts, boundaries, block_size), build)


@dataclass(frozen=True)
class _Piece:
    sequence: Expr  # of a packed one, -1 and one past the last stand for the rows before and after all sequences
    start: Expr  # the sequence's rows
    end: Expr
    first: Expr  # the piece's rows
    stop: Expr


class _Cut:
    """The rows of a tensor, cut into `count` pieces of at most `most` rows that stay within one sequence."""

    def __init__(self, tensor: Value, boundaries: Value | None, most: int) -> None:
        self._length, self._boundaries, self._most = size(tensor, 1), boundaries, most
        if boundaries is None:
            self.count = size(tensor, 0) * ceil_div(self._length, most)
        else:  # Segment s takes its pieces from number start // most + s on, which needs no running sum.
            spare = 0 if most == 1 else size(boundaries, 0) + 1
            self.count = where(self._length > 0, self._length // most + spare, 0)

    def piece(self, kernel: KernelScope, number: Expr) -> _Piece:
        length, most = kernel.number(self._length), self._most
        if self._boundaries is None:
            pieces = ceil_div(length, most)
            sequence = number // pieces
            start, end, skipped = sequence * length, (sequence + 1) * length, number - sequence * pieces
        else:
            edges = kernel.buffer(self._boundaries)

            def first_piece(segment: Expr) -> Expr:
                row = boundary(edges, segment - 1, length)
                return row if most == 1 else row // most + segment

            segment = last_at_most(number, edges.size(0) + 1, first_piece)
            sequence, skipped = segment - 1, number - first_piece(segment)
            start = boundary(edges, sequence, length)
            end = where(segment == edges.size(0), length, boundary(edges, segment, length))
        first = start + skipped * most
        return _Piece(sequence, start, end, first, first + minimum(end - first, most))


def _rows_of(kernel: KernelScope, sequence: Expr, length: Expr, boundaries: Value | None) -> tuple[Expr, Expr]:
    """The first row of a sequence, and how many it has."""
    rows = kernel.number(length)
    if boundaries is None:
        return sequence * rows, rows
    edges = kernel.buffer(boundaries)
    start, is_real = boundary(edges, sequence, rows), (sequence >= 0) & (sequence + 1 < edges.size(0))
    return start, where(is_real, maximum(boundary(edges, sequence + 1, rows) - start, 0), 0)


def _key_rows(host: Host, op: Any, pooled: bool) -> tuple[Expr, Value | None]:
    """The number of key tokens, and for packed sequences the boundaries among the rows of `op.k`."""
    if not pooled:
        return size(op.k, 1), op.cu_seqlens_k
    if op.cu_seqlens_k is None or op.cu_entries is not None:
        return Expr(op.key_length), op.cu_entries
    return Expr(op.key_length), pooled_starts(host, op.cu_seqlens_k, Expr(op.key_length), op.stride)


@dataclass(frozen=True)
class Span:
    """Consecutive queries of one sequence. There may be none."""

    first: Expr  # row
    stop: Expr
    position: Expr  # of the first; negative if it comes before the sequence's keys
    keys: Expr  # the row of the sequence's first key, or of its first pooled entry

    @property
    def last_position(self) -> Expr:
        """-1 if the span is empty, so that it sees nothing."""
        return where(self.stop > self.first, self.position + (self.stop - self.first - 1), -1)


class Queries:
    """An op's queries, cut into `count` spans of at most `tokens`. With `pooled`, its keys are compressed entries."""

    def __init__(self, host: Host, op: Any, tokens: int, pooled: bool = False) -> None:
        self._cut, self._cu_seqlens_k, self._key_rows = (
            _Cut(op.q, op.cu_seqlens_q, tokens),
            op.cu_seqlens_k,
            size(op.k, 1),
        )
        self._key_length, self._key_boundaries = _key_rows(host, op, pooled)
        self.count = self._cut.count

    def span(self, kernel: KernelScope, number: Expr) -> Span:
        piece = self._cut.piece(kernel, number)
        _, key_length = _rows_of(kernel, piece.sequence, self._key_length, self._cu_seqlens_k)
        keys, _ = _rows_of(kernel, piece.sequence, self._key_rows, self._key_boundaries)
        return Span(piece.first, piece.stop, key_length - (piece.end - piece.first), keys)


@dataclass(frozen=True)
class KeySpan:
    """Consecutive keys, or compressed entries, of one sequence. There may be none."""

    first: Expr  # row
    stop: Expr
    number: Expr  # of the first, within its sequence
    first_query: Expr  # the rows of the sequence's queries
    stop_query: Expr
    origin: Expr  # the row that a query at position 0 would have


class Keys:
    """An op's keys, cut into `count` spans of at most `most`."""

    def __init__(self, host: Host, op: Any, most: int, pooled: bool = False) -> None:
        self._key_length, boundaries = _key_rows(host, op, pooled)
        self._cut, self._op, self._length = _Cut(op.k, boundaries, most), op, size(op.q, 1)
        self.count = self._cut.count

    def span(self, kernel: KernelScope, number: Expr) -> KeySpan:
        piece = self._cut.piece(kernel, number)
        _, key_length = _rows_of(kernel, piece.sequence, self._key_length, self._op.cu_seqlens_k)
        first, queries = _rows_of(kernel, piece.sequence, self._length, self._op.cu_seqlens_q)
        stop = where(piece.stop > piece.first, first + queries, first)
        return KeySpan(piece.first, piece.stop, piece.first - piece.start, first, stop, stop - key_length)
