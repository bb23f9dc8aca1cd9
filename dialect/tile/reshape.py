"""Seeing a tile's elements in another shape."""

from dataclasses import replace
from math import prod

from trilith.dialect.definition import Result
from trilith.dialect.layout import RegisterLayout
from trilith.dialect.tile.compute import NarrowingOp
from trilith.dialect.tile.types import Tile, shape_of


class Reshape(NarrowingOp, dialect=Tile, name="reshape", pure=True):
    """The same elements in row-major order. A layout maps to that order already, so nothing moves."""

    result: Result

    def workable(self, layout: RegisterLayout) -> RegisterLayout:
        return layout

    def narrowed(self, layout: RegisterLayout) -> RegisterLayout:
        return replace(layout, shape=shape_of(self.result))

    def check(self) -> None:
        super().check()
        self._require_shape(prod(shape_of(self.result)) == prod(shape_of(self.source)))
        self._check_layouts()
