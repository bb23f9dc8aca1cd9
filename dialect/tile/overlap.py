"""Overlapping a launch with the one before it, on a target that can. Elsewhere these ops do nothing."""

from collections.abc import Sequence
from math import prod

from trilith.dialect.definition import Result, Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.strides import is_aligned, static_strides
from trilith.dialect.structure import ops_of, target_of
from trilith.dialect.tile.memory import require_buffer
from trilith.dialect.tile.structure import KernelOp, kernel_of, team_of
from trilith.dialect.tile.types import Tile, require_i32


class _OverlapOp(KernelOp, effects=Effects(synchronizes=Scope.GRID)):
    pass


class AdmitNext(_OverlapOp, dialect=Tile, name="admit_next"):
    """The next launch may start once every workgroup has come here, or ended."""

    def check(self) -> None:
        require(not team_of(self).producer_registers, "cannot stand in a kernel with a producer")
        alone = not ops_of(kernel_of(self), AwaitPrevious)
        require(alone, "cannot share a kernel with 'tile.await_previous', since three launches could then overlap")


class AwaitPrevious(_OverlapOp, dialect=Tile, name="await_previous"):
    """Waits for the launch before this one to end. A kernel without this op waits before it reaches global memory.

    Until then a workgroup must not touch what that launch writes, nor write what it reads. The body must know that
    launch to have waited before it let this one in, so that all earlier ones have ended.

    A producer role waits only at an op that is `for_producer`, and the other roles only at one that is not. So rings
    may fill while the launch before still runs.
    """

    for_producer: bool = False


class _PlaceOp(KernelOp):
    """It needs no wait for the launch before. A place outside the buffer is none."""

    buffer: Value
    place: Sequence[Value]

    def check(self) -> None:
        require(target_of(self).dependent_launch, f"is not available on {target_of(self).name}")
        require_buffer(self.buffer)
        for each in self.place:
            require_i32(each, "a place")


class Peek(_PlaceOp, dialect=Tile, name="peek", effects=Effects(reads="buffer")):
    """A guess at one integer, for the place of a prefetch. The launch before may still change it."""

    result: Result

    def check(self) -> None:
        super().check()
        require(len(self.place) == self.buffer.type.rank, f"needs a place on each of {self.buffer.type.rank} axes")
        found = str(self.result.type), str(self.buffer.type.element_type)
        require(found in (("i32",) * 2, ("i64",) * 2), f"gives its buffer's i32 or i64, found {found[0]}")


class Prefetch(_PlaceOp, dialect=Tile, name="prefetch", effects=Effects(reads="buffer", synchronizes=Scope.THREAD)):
    """Starts to bring into the L2 cache all that lies at a place on the buffer's first axes."""

    def check(self) -> None:
        super().check()
        require(run_bytes(self.buffer.type, len(self.place)), "needs one aligned run of bytes at each place")


def run_bytes(memref: ir.Type, axes: int) -> int:
    """At a place on the first `axes` axes, if they surely follow each other and are aligned. Otherwise 0."""
    rest, strides = memref.shape[axes:], static_strides(memref)[axes:]
    is_dense = min(rest, default=0) > 0 and strides == [prod(rest[axis + 1 :]) for axis in range(len(rest))]
    size = prod(rest) * element_bytes(memref)
    return size if is_dense and is_aligned(memref) and size % VECTOR_BYTES == 0 else 0
