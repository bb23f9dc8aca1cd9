"""The ops that scheduling adds: slots, asynchronous copies and synchronization.

A `count` numbers the uses of a ring from 0. Use `count` takes slot `count % depth`.

Arrivals and waits at an mbarrier never race with each other, so their effects count as reads.
"""

from collections.abc import Sequence

from trilith.dialect.definition import Result, Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.structure import producer, target_of
from trilith.dialect.tile.copies import async_copy_obstacle, tensor_copy_obstacle
from trilith.dialect.tile.memory import UNPLACED, CopyOp
from trilith.dialect.tile.pipeline import require_slot
from trilith.dialect.tile.structure import KernelOp, warps_of
from trilith.dialect.tile.types import MbarriersType, SharedType, Tile, require_i32, require_kind

_DEEPEST = 1024


class Slot(KernelOp, dialect=Tile, name="slot", pure=True):
    ring: Value
    count: Value
    result: Result

    def check(self) -> None:
        require_slot(self.ring, self.result)
        require_i32(self.count, "the count")


class Mbarriers(KernelOp, dialect=Tile, name="mbarriers", effects=Effects(allocates="result", writes="result")):
    """Initialises `depth` mbarriers, each of whose phases ends after `arrivals` warps have arrived."""

    depth: int
    arrivals: int
    offset: int = UNPLACED
    result: Result

    def check(self) -> None:
        require(target_of(self).transport == "tma", f"is not available on {target_of(self).name}")
        require(isinstance(self.result.type, MbarriersType), f"gives !tile.signals, found {self.result.type}")
        require(min(self.depth, self.arrivals) >= 1, "needs a positive depth and number of arrivals")
        require(self.depth <= _DEEPEST, f"takes a depth of at most {_DEEPEST}, found {self.depth}")


def _require_signal(mbarriers: Value, count: Value) -> None:
    require(
        isinstance(producer(mbarriers), Mbarriers), f"needs the result of a 'tile.mbarriers', found {mbarriers.type}"
    )
    require_i32(count, "the count")


class Arrive(KernelOp, dialect=Tile, name="arrive", effects=Effects(reads="mbarriers", synchronizes=Scope.WORKGROUP)):
    """One lane of each warp signals that it is done with use `count`."""

    mbarriers: Value
    count: Value

    def check(self) -> None:
        _require_signal(self.mbarriers, self.count)


class Await(KernelOp, dialect=Tile, name="await", effects=Effects(reads="mbarriers", synchronizes=Scope.WORKGROUP)):
    """Waits for the signal of use `count`, or with `previous` for that of the slot's use before it, if there was one.

    With `leader`, only the warp that issues tensor copies waits.
    """

    mbarriers: Value
    count: Value
    previous: bool = False
    leader: bool = False

    def check(self) -> None:
        _require_signal(self.mbarriers, self.count)


class TensorCopy(
    CopyOp,
    dialect=Tile,
    name="tensor_copy",
    effects=Effects(reads="source", writes="destination mbarriers", starts=True, async_proxy=True),
):
    """A copy by TMA, which gives the signal of use `count` when it has landed."""

    mbarriers: Value
    count: Value

    def check(self) -> None:
        super().check()
        _require_signal(self.mbarriers, self.count)
        obstacle = tensor_copy_obstacle(self.source, self.destination)
        require(obstacle is None, f"cannot use TMA: {obstacle}")


class AsyncCopy(
    CopyOp, dialect=Tile, name="async_copy", effects=Effects(reads="source", writes="destination", starts=True)
):
    """A copy that all threads issue, 16 bytes at a time, and that lands by a later `copy_wait`."""

    def check(self) -> None:
        super().check()
        target = target_of(self)
        require(target.transport != "registers", f"is not available on {target.name}")
        obstacle = async_copy_obstacle(self.source, self.destination, warps_of(self), target)
        require(obstacle is None, f"cannot be asynchronous: {obstacle}")


class EmptyCopy(KernelOp, dialect=Tile, name="empty_copy", effects=Effects(synchronizes=Scope.THREAD)):
    """Copies nothing, but counts as one `async_copy` for `copy_wait`."""

    def check(self) -> None:
        require(target_of(self).transport in ("cp.async", "tma"), f"is not available on {target_of(self).name}")


class CopyWait(
    KernelOp, dialect=Tile, name="copy_wait", effects=Effects(writes="slots", synchronizes=Scope.THREAD, completes=True)
):
    """Waits until this thread's copies to `slots` have landed, by letting only its latest `pending` stay in flight.

    `pending` counts what the hardware does: whole copies with cp.async, and instructions with direct-to-LDS loads.
    """

    slots: Sequence[Value]
    pending: int

    def check(self) -> None:
        require(self.pending >= 0, f"pending must not be negative, found {self.pending}")
        for slot in self.slots:
            require_kind(slot, "a slot", SharedType)


class Barrier(KernelOp, dialect=Tile, name="barrier", effects=Effects(synchronizes=Scope.WORKGROUP)):
    """Orders shared accesses among the warps that run it, or with `within_warp` among the lanes of each."""

    within_warp: bool = False

    def effects(self) -> Effects:
        return Effects(synchronizes=Scope.WARP) if self.within_warp else self.declared_effects


class Fence(KernelOp, dialect=Tile, name="fence", effects=Effects(synchronizes=Scope.THREAD)):
    """Orders ordinary shared accesses before those by the async proxy that follow the next barrier or signal."""
