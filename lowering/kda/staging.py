"""Tiles on their way through shared memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod

from trilith.dialect.layout import Shape
from trilith.dialect.mlir import ir
from trilith.dialect.tile.types import contents, element_type
from trilith.language.arithmetic import Expr
from trilith.language.tiles import Box, Ring, Shared


def shared(tile: Expr) -> Shared:
    rows, columns = tile.shape
    copy = Shared.allocate((rows, columns), tile.element)
    copy.store(tile)
    return copy


def in_rows(tile: Expr) -> Expr:
    """A product's result, spread over the lanes anew so that global accesses to it are wide."""
    return shared(tile).load()


def transposed_in_rows(tile: Expr) -> Expr:
    rows, columns = tile.shape
    copy = Shared.allocate((columns, rows), tile.element)
    copy.T.store(tile)
    return copy.load()


class Feed:
    """Brings boxes to shared memory: ahead of time through a ring or, at depth 0, when they are needed."""

    def __init__(self, depth: int, shape: Shape, element: ir.Type) -> None:
        self._shape, self._element = shape, element
        self._ring = Ring(depth, shape, element) if depth else None

    def start(self, box: Box) -> Callable[[], Shared]:
        """Gives what to call once the tile is wanted."""
        if self._ring is None:
            copy = Shared.allocate(self._shape, self._element)
            copy.store(box)
            return lambda: copy
        self._ring.fill(box)
        return self._ring.consume

    def open(self, box: Box) -> Shared:
        return self.start(box)()

    def close(self) -> None:
        if self._ring is not None:
            self._ring.release()

    @contextmanager
    def opened(self, box: Box) -> Iterator[Shared]:
        yield self.open(box)
        self.close()


class Feeds(dict[str, Feed]):
    """By the operand's name. Each is made for its first box, whose shape the later ones have too."""

    def of(self, name: str, depth: int, box: Box, shape: Shape | None = None) -> Feed:
        if name not in self:
            *outer, last = contents(box.value.type).shape
            self[name] = Feed(depth, shape or (prod(outer), last), element_type(box.value))
        return self[name]
