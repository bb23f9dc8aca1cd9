"""Ops that pass their operands through, and only shape the machine code."""

from trilith.dialect.definition import Result, Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.tile.structure import KernelOp
from trilith.dialect.tile.types import Tile, element_type, require_i32, require_kind


class Rematerialize(KernelOp, dialect=Tile, name="rematerialize", effects=Effects(synchronizes=Scope.THREAD)):
    """The rest of the block works out its own addresses and coordinates, and repeats its loads.

    The back ends hoist whatever a loop does not change, and keep whatever is used twice. In a long body that spills.
    """


class ScheduleBarrier(KernelOp, dialect=Tile, name="schedule_barrier", effects=Effects(synchronizes=Scope.THREAD)):
    """The tile is computed by this point.

    The back ends move arithmetic down to its first use, and so would hold the terms of a running sum, not the sum.
    On NVIDIA's chips no instruction is scheduled across this op.
    """

    value: Value

    def check(self) -> None:
        require_kind(self.value, "the value")
        require(str(element_type(self.value)) == "f32", f"needs a tile of f32, found {self.value.type}")


class SetPriority(KernelOp, dialect=Tile, name="set_priority", effects=Effects(synchronizes=Scope.THREAD)):
    """From here on the warp is served before those of a lower `level`, if the chip has priorities. It starts at 0."""

    level: int

    def check(self) -> None:
        require(0 <= self.level <= 3, f"level must be 0 to 3, found {self.level}")


class Uniform(KernelOp, dialect=Tile, name="uniform", pure=True):
    """The same scalar, held once for its whole warp.

    ptxas gives each lane its own copy of a number that comes from a load, or of the several that it is made from.
    """

    value: Value
    result: Result

    def check(self) -> None:
        require_i32(self.value, "the value")
        require_i32(self.result, "the result")


class Unsigned(KernelOp, dialect=Tile, name="unsigned", pure=True):
    """The same i32, to be taken as unsigned in a box's origin: if that is negative, no element of the box is valid.

    A box that cannot start before its buffer and reach into it needs half the checks, and only such a box can have a
    limit in a copy by TMA. This op serves where an origin comes from a load or a subtraction, which hide its sign.
    """

    value: Value
    result: Result

    def check(self) -> None:
        require_i32(self.value, "the value")
        require_i32(self.result, "the result")
