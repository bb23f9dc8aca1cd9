"""Overlapping a launch with the one before it, on a target that can. Elsewhere these ops do nothing."""

from trilith.dialect.definition import require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.structure import ops_of
from trilith.dialect.tile.structure import KernelOp, kernel_of, team_of
from trilith.dialect.tile.types import Tile


class AdmitNext(KernelOp, dialect=Tile, name="admit_next", effects=Effects(synchronizes=Scope.GRID)):
    """The next launch may start once every workgroup has come here, or ended."""

    def check(self) -> None:
        require(not team_of(self).producer_registers, "cannot stand in a kernel with a producer")
        alone = not ops_of(kernel_of(self), AwaitPrevious)
        require(alone, "cannot share a kernel with 'tile.await_previous', since three launches could then overlap")


class AwaitPrevious(KernelOp, dialect=Tile, name="await_previous", effects=Effects(synchronizes=Scope.GRID)):
    """Waits for the launch before this one to end. A kernel without this op waits before it reaches global memory.

    Until then a workgroup must not touch what that launch writes, nor write what it reads. The body must know that
    launch to have waited before it let this one in, so that all earlier ones have ended.

    A producer role waits only at an op that is `for_producer`, and the other roles only at one that is not. So rings
    may fill while the launch before still runs.
    """

    for_producer: bool = False
