"""The rows of a tensor of keys, cut into blocks that restart at each sequence."""

from dataclasses import dataclass

from trilith.dialect.arithmetic import Expr, ceil_div, minimum, where
from trilith.dialect.definition import Value
from trilith.dialect.tile.builder import Buffer
from trilith.lowering.host import KernelScope, size
from trilith.lowering.nsa.sequences import boundary, last_at_most


@dataclass(frozen=True)
class KeyBlock:
    first: Expr  # row
    stop: Expr  # at most `first` if the block is empty
    sequence: Expr  # -1 for rows that no packed sequence covers
    position: Expr  # of the first key


class KeyBlocks:
    """`count` blocks, some of them empty, that between them hold every row once.

    Packed rows fall into segments: segment s lies between boundaries s - 1 and s, so the first and the last are what
    no sequence covers. Its blocks are numbered from start // block_size + s, which needs no running sum.
    """

    def __init__(self, keys: Value, boundaries: Value | None, block_size: int) -> None:
        self._length, self._boundaries, self._size = size(keys, 1), boundaries, block_size
        if boundaries is None:
            self.count = size(keys, 0) * ceil_div(self._length, block_size)
        else:
            self.count = self._length // block_size + size(boundaries, 0) + 1

    def block(self, kernel: KernelScope, number: Expr) -> KeyBlock:
        length = kernel.number(self._length)
        if self._boundaries is None:
            each = ceil_div(length, self._size)
            sequence, position = number // each, number % each * self._size
            start = sequence * length
            end = start + length
        else:
            edges = kernel.buffer(self._boundaries)
            segment = last_at_most(number, edges.size(0) + 1, lambda each: self._first_of(edges, each, length))
            is_last = segment == edges.size(0)
            sequence = where(is_last, -1, segment - 1)
            position = (number - self._first_of(edges, segment, length)) * self._size
            start, end = boundary(edges, segment - 1, length), where(is_last, length, boundary(edges, segment, length))
        return KeyBlock(start + position, minimum(start + position + self._size, end), sequence, position)

    def first_of_sequence(self, kernel: KernelScope, row: Expr) -> Expr:
        """The number of the first block of the sequence that holds this key row."""
        length = kernel.number(self._length)
        if self._boundaries is None:
            return row // length * ceil_div(length, self._size)
        edges = kernel.buffer(self._boundaries)
        sequence = last_at_most(row, edges.size(0), lambda each: boundary(edges, each, length))
        return self._first_of(edges, sequence + 1, length)

    def _first_of(self, edges: Buffer, segment: Expr, length: Expr) -> Expr:
        return boundary(edges, segment - 1, length) // self._size + segment
