"""From the number of a piece of work to its place in a sequence, for batches and for packed sequences alike.

Kernels see batch and length as one axis of rows. Boundaries come from a tensor and so are never trusted: they are
clamped to the buffers. Rows outside every packed sequence count as sequences that have no keys.
"""

from collections.abc import Callable
from dataclasses import dataclass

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
    """An op's queries, cut into `count` spans of at most `tokens`. With `pooled`, its keys are pooled entries."""

    def __init__(self, host: Host, op: Value, tokens: int, pooled: bool = False) -> None:
        self._op, self._tokens = op, tokens
        self._length, self._key_rows = size(op.q, 1), size(op.k, 1)
        self._key_length = Expr(op.key_length) if pooled else self._key_rows
        self._starts = None
        if op.cu_seqlens_q is None:
            self.count = size(op.q, 0) * ceil_div(self._length, tokens)
            return
        # Segment s takes its spans from number start // tokens + s on, which needs no running sum.
        spare = 0 if tokens == 1 else size(op.cu_seqlens_q, 0) + 1
        self.count = where(self._length > 0, self._length // tokens + spare, 0)
        if pooled:
            self._starts = pooled_starts(host, op.cu_seqlens_k, self._key_length, op.block_size)

    def span(self, kernel: KernelScope, number: Expr) -> Span:
        length, key_length = kernel.number(self._length), kernel.number(self._key_length)
        if self._op.cu_seqlens_q is not None:
            return self._packed_span(kernel, number, length, key_length)
        spans = ceil_div(length, self._tokens)
        sequence = number // spans
        offset = (number - sequence * spans) * self._tokens
        first = sequence * length + offset
        stop = first + minimum(length - offset, self._tokens)
        return Span(first, stop, offset + key_length - length, sequence * kernel.number(self._key_rows))

    def _packed_span(self, kernel: KernelScope, number: Expr, length: Expr, key_length: Expr) -> Span:
        """Segment s lies between boundaries s - 1 and s: the first and the last are what no sequence covers."""
        queries, keys = kernel.buffer(self._op.cu_seqlens_q), kernel.buffer(self._op.cu_seqlens_k)

        def first_span(segment: Expr) -> Expr:
            start = boundary(queries, segment - 1, length)
            return start if self._tokens == 1 else start // self._tokens + segment

        segment = last_at_most(number, queries.size(0) + 1, first_span)
        is_last = segment == queries.size(0)
        start, end = boundary(queries, segment - 1, length), where(is_last, length, boundary(queries, segment, length))
        key_start, key_end = boundary(keys, segment - 1, key_length), boundary(keys, segment, key_length)
        own_keys = where(is_last | (segment == 0), 0, key_end - key_start)
        first = start + (number - first_span(segment)) * self._tokens
        if self._starts is not None:
            key_start = kernel.buffer(self._starts).read(segment - 1)
        return Span(first, minimum(first + self._tokens, end), own_keys - (end - first), key_start)
