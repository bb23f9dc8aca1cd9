"""A tile's extents are powers of two, so a head of another width goes in *pieces*: 192 as 128 and 64."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr, Variable
from trilith.language.tiles import Box, Multiplier, Pending, Ring, Shared, full
from trilith.lowering.nsa.streams import stream, transposed

Operands: TypeAlias = Sequence[Expr | Shared]  # a tile's pieces


class Columns(NamedTuple):
    start: int
    width: int


def pieces_of(width: int) -> list[Columns]:
    """The widest comes first."""
    widths = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    return [Columns(sum(widths[:number]), each) for number, each in enumerate(widths)]


class Rings:
    """One for each piece, used as one."""

    def __init__(self, depth: int, rows: int, width: int, element: ir.Type) -> None:
        self._rings = {piece: stream(depth, (rows, piece.width), element) for piece in pieces_of(width)}

    @property
    def widest(self) -> Ring:
        return next(iter(self._rings.values()))

    def fill(self, box: Callable[[Columns], Box], rows: int | None = None) -> None:
        """`rows` is that of this use's slot, if it is smaller than the rings'."""
        for piece, ring in self._rings.items():
            ring.fill(box(piece), None if rows is None else (rows, piece.width))

    def consume(self) -> list[Shared]:
        return [ring.consume() for ring in self._rings.values()]

    def release(self) -> None:
        for ring in self._rings.values():
            ring.release()

    def take(self) -> list[Expr]:
        return [ring.take() for ring in self._rings.values()]


def inner_products(multiply: Multiplier, left: Operands, right: Operands) -> Pending:
    """Starts `left @ right.T`."""
    product = multiply(left[0], transposed(right[0]))
    for ours, theirs in zip(left[1:], right[1:], strict=True):
        product = multiply(ours, transposed(theirs), product)
    return product


class Sum:
    """Of products that are as wide as a head. A loop must carry `state`."""

    def __init__(self, multiply: Multiplier, rows: int, width: int) -> None:
        self._multiply, self._pieces = multiply, pieces_of(width)
        self.state = [Variable(full((rows, piece.width), 0.0)) for piece in self._pieces]

    def start(self, weights: Expr, terms: Operands) -> list[Pending]:
        return [self._multiply(weights, each, total) for each, total in zip(terms, self.state, strict=True)]

    def finish(self, products: list[Pending]) -> None:
        for total, product in zip(self.state, products, strict=True):
            total.set(product.wait())

    def __iter__(self) -> Iterator[tuple[int, Expr]]:
        """Each piece, with its first column."""
        return zip((piece.start for piece in self._pieces), self.state, strict=True)
