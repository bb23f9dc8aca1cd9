"""Reading part of a tile: a block of shared memory, or one member of each group of rows or columns."""

from trilith.dialect.definition import Ints, Result, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.layout import RegisterLayout, is_power_of_two
from trilith.dialect.tile.compute import NarrowingOp
from trilith.dialect.tile.structure import KernelOp
from trilith.dialect.tile.types import SharedType, Tile, require_kind, require_same_element, shape_of


class LoadPart(KernelOp, dialect=Tile, name="load_part", effects=Effects(reads="source")):
    """The part of a shared tile that starts at `offsets`, which are multiples of its extents, into registers."""

    source: Value
    offsets: Ints
    result: Result

    def check(self) -> None:
        require_kind(self.source, "the source", SharedType)
        require_kind(self.result, "the result")
        require_same_element(self.source, self.result)
        require(len(self.offsets) == 2, f"needs two offsets, found {len(self.offsets)}")
        for offset, part, whole in zip(self.offsets, shape_of(self.result), shape_of(self.source), strict=True):
            require(offset in range(0, whole - part + 1, part), f"cannot take {part} of {whole} from offset {offset}")


class Pick(NarrowingOp, dialect=Tile, name="pick", pure=True):
    """In each run of `group` elements along an axis, all become number `member`. Lanes exchange data, warps do not."""

    axis: int
    group: int
    member: int
    result: Result

    @property
    def stride(self) -> int:
        """The distance between neighbours along the axis, in a row-major index."""
        return 1 if self.axis else shape_of(self.source)[1]

    def workable(self, layout: RegisterLayout) -> RegisterLayout:
        return layout.within_warps((self.group - 1) * self.stride)

    def check(self) -> None:
        super().check()
        require(self.axis in (0, 1), f"axis must be 0 or 1, found {self.axis}")
        self._require_shape(shape_of(self.result) == shape_of(self.source))
        extent = shape_of(self.source)[self.axis]
        require(is_power_of_two(self.group) and self.group <= extent, f"cannot cut {extent} into runs of {self.group}")
        require(0 <= self.member < self.group, f"has no member {self.member} in a run of {self.group}")
        self._check_layouts()
