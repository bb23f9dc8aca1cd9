"""Cutting batches and packed sequences into pieces of work, with no table.

Kernels see batch and length as one axis of rows. Boundaries come from a tensor and so are never trusted: they are
clamped to the buffers.
"""

from collections.abc import Callable
from dataclasses import dataclass

from trilith.dialect.definition import Value
from trilith.language.arithmetic import Expr, Variable, ceil_div, clamp, loop, minimum, where
from trilith.language.tiles import Buffer, as_index, unsigned
from trilith.lowering.host import KernelScope, size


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


@dataclass(frozen=True)
class Piece:
    sequence: Expr  # -1 for rows that no packed sequence covers
    start: Expr  # the sequence's rows
    end: Expr
    first: Expr  # the piece's rows; there are none if `stop <= first`
    stop: Expr

    @property
    def position(self) -> Expr:
        return self.first - self.start


class Cut:
    """The rows of a tensor, as `count` pieces of at most `most` rows that stay within one sequence.

    Packed rows fall into segments: segment s lies between boundaries s - 1 and s, so the first and the last are what
    no sequence covers. Its pieces are numbered from start // most + s, which needs no running sum.
    """

    def __init__(self, tensor: Value, boundaries: Value | None, most: int) -> None:
        self._length, self._boundaries, self._most = size(tensor, 1), boundaries, most
        if boundaries is None:
            self.count = size(tensor, 0) * ceil_div(self._length, most)
        else:
            spare = 0 if most == 1 else size(boundaries, 0) + 1
            self.count = where(self._length > 0, self._length // most + spare, 0)

    def piece(self, kernel: KernelScope, number: Expr) -> Piece:
        length = kernel.number(self._length)
        if self._boundaries is None:
            pieces = ceil_div(length, self._most)
            sequence = number // pieces
            start, end, skipped = sequence * length, (sequence + 1) * length, number - sequence * pieces
        else:
            edges = kernel.buffer(self._boundaries)
            segment = last_at_most(number, edges.size(0) + 1, lambda each: self._first_of(edges, each, length))
            is_last, skipped = segment == edges.size(0), number - self._first_of(edges, segment, length)
            start, end = boundary(edges, segment - 1, length), where(is_last, length, boundary(edges, segment, length))
            sequence = where(is_last, -1, segment - 1)
        first = unsigned(start + skipped * self._most)
        return Piece(sequence, start, end, first, first + minimum(end - first, self._most))

    def first_of_sequence(self, kernel: KernelScope, row: Expr) -> Expr:
        """The number of the first piece of the sequence that holds this row."""
        length = kernel.number(self._length)
        if self._boundaries is None:
            return row // length * ceil_div(length, self._most)
        edges = kernel.buffer(self._boundaries)
        sequence = last_at_most(row, edges.size(0), lambda each: boundary(edges, each, length))
        return self._first_of(edges, sequence + 1, length)

    def _first_of(self, edges: Buffer, segment: Expr, length: Expr) -> Expr:
        row = boundary(edges, segment - 1, length)
        return row if self._most == 1 else row // self._most + segment
