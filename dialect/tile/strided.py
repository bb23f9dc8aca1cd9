"""Moving every nth row of a tile, so that a body can finish with some rows before it starts on the next."""

from math import prod
from typing import NamedTuple

from trilith.dialect.definition import Result, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.layout import RegisterLayout
from trilith.dialect.tile.memory import StoreOp
from trilith.dialect.tile.structure import KernelOp
from trilith.dialect.tile.types import (
    SharedType,
    Tile,
    contents,
    register_layout,
    require_kind,
    require_same_element,
    shape_of,
)


class Stride(NamedTuple):
    """`whole` is cut into as many runs of rows as `part` has rows, and `part` stands for row `member` of each."""

    part: Value
    whole: Value
    member: int

    @property
    def run(self) -> int:
        return int(prod(contents(self.whole.type).shape) // prod(shape_of(self.part)))

    @property
    def start(self) -> int:
        """The index in the whole of the part's first element."""
        return self.member * shape_of(self.part)[1]

    @property
    def layout(self) -> RegisterLayout:
        """That of the part, in indices of the whole."""
        return register_layout(self.part).strided(self.run)

    def check(self) -> None:
        require_same_element(self.whole, self.part)
        fits = self.run > 0 and contents(self.whole.type).shape[-1] == shape_of(self.part)[1]
        require(fits, f"cannot spread {contents(self.part.type)} over the rows of {self.whole.type}")
        require(0 <= self.member < self.run, f"has no member {self.member} in a run of {self.run}")


class LoadStrided(KernelOp, dialect=Tile, name="load_strided", effects=Effects(reads="source")):
    """Row `member` of each run of a shared tile's rows. There are as many runs as the result has rows."""

    source: Value
    member: int
    result: Result

    @property
    def stride(self) -> Stride:
        return Stride(self.result, self.source, self.member)

    def check(self) -> None:
        require_kind(self.source, "the source", SharedType)
        require_kind(self.result, "the result")
        self.stride.check()


class StoreStrided(StoreOp, dialect=Tile, name="store_strided"):
    """Each row of `value`, into row `member` of a run of the rows of a box or a shared tile."""

    member: int

    @property
    def stride(self) -> Stride:
        return Stride(self.value, self.destination, self.member)

    def check(self) -> None:
        super().check()
        self.stride.check()
