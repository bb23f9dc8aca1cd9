"""From the number of a piece of work to its queries and keys. Rows outside every packed sequence meet none."""

from dataclasses import dataclass

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.nsa import Scoring
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, Variable, ceil_div, clamp, loop, maximum, where
from trilith.language.tiles import as_index, full, reduce, running_sum, uniform
from trilith.lowering.cuts import Cut, boundary
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, index, size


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


def _rows_of(kernel: KernelScope, sequence: Expr, length: Expr, boundaries: Value | None) -> tuple[Expr, Expr]:
    """The first row of a sequence, and how many it has."""
    rows = kernel.number(length)
    if boundaries is None:
        return sequence * rows, rows
    edges = kernel.buffer(boundaries)
    start, is_real = boundary(edges, sequence, rows), sequence >= 0
    return start, where(is_real, maximum(boundary(edges, sequence + 1, rows) - start, 0), 0)


def _key_rows(host: Host, op: Scoring, pooled: bool) -> tuple[Expr, Value | None]:
    """The number of key tokens, and for packed sequences the boundaries among the rows of `op.k`."""
    if not pooled:
        return size(op.k, 1), op.cu_seqlens_k
    if op.cu_seqlens_k is None or op.cu_entries is not None:
        return Expr(op.key_length), op.cu_entries
    return Expr(op.key_length), pooled_starts(host, op.cu_seqlens_k, Expr(op.key_length), op.stride)


def warp_uniform(boundaries: Value | None, *numbers: Expr) -> list[Expr]:
    """A span lives as long as its kernel, and that of a packed sequence would take registers in every lane."""
    return [number if boundaries is None else uniform(number) for number in numbers]


@dataclass(frozen=True)
class Span:
    """Consecutive queries of one sequence. There may be none."""

    first: Expr  # row
    stop: Expr
    position: Expr  # of the first; negative if it comes before the sequence's keys
    keys: Expr  # the row of the sequence's first key, or of its first pooled entry
    number: Expr  # among all the spans
    preceding: Expr  # queries in its sequence

    @property
    def last_position(self) -> Expr:
        """-1 if the span is empty, so that it sees nothing."""
        return where(self.stop > self.first, self.position + (self.stop - self.first - 1), -1)


class Queries:
    """An op's queries, cut into `count` spans of at most `tokens`. With `pooled`, its keys are compressed entries."""

    def __init__(self, host: Host, op: Scoring, tokens: int, pooled: bool = False) -> None:
        self._cut, self._cu_seqlens_k, self._key_rows = (
            Cut(op.q, op.cu_seqlens_q, tokens),
            op.cu_seqlens_k,
            size(op.k, 1),
        )
        self._key_length, self._key_boundaries = _key_rows(host, op, pooled)
        self.count = self._cut.count

    def span(self, kernel: KernelScope, number: Expr) -> Span:
        piece = self._cut.piece(kernel, number)
        _, key_length = _rows_of(kernel, piece.sequence, self._key_length, self._cu_seqlens_k)
        keys, _ = _rows_of(kernel, piece.sequence, self._key_rows, self._key_boundaries)
        position = key_length - (piece.end - piece.first)
        first, stop, position, keys = warp_uniform(self._cu_seqlens_k, piece.first, piece.stop, position, keys)
        return Span(first, stop, position, keys, number, piece.position)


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

    def __init__(self, host: Host, op: Scoring, most: int, pooled: bool = False) -> None:
        self._key_length, boundaries = _key_rows(host, op, pooled)
        self._cut, self._op, self._length = Cut(op.k, boundaries, most), op, size(op.q, 1)
        self.count = self._cut.count

    def span(self, kernel: KernelScope, number: Expr) -> KeySpan:
        piece = self._cut.piece(kernel, number)
        _, key_length = _rows_of(kernel, piece.sequence, self._key_length, self._op.cu_seqlens_k)
        first, queries = _rows_of(kernel, piece.sequence, self._length, self._op.cu_seqlens_q)
        stop = where(piece.stop > piece.first, first + queries, first)
        fields = piece.first, piece.stop, piece.position, first, stop, stop - key_length
        return KeySpan(*warp_uniform(self._op.cu_seqlens_k, *fields))
