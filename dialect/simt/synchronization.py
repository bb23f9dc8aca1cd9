"""Barriers, fences, mbarriers, and the order of grids."""

from trilith.dialect.definition import Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.simt.kernel import Kernel, Simt, ThreadOp, TmaOp, WarpgroupOp
from trilith.dialect.simt.types import require_range, require_types
from trilith.dialect.targets import Target

_MBARRIER_LIMIT = 2**20 - 1  # on both its arrivals and its bytes


def _require_warps(threads: int, kernel: Kernel, target: Target) -> None:
    whole = threads in range(target.lanes, kernel.threads + 1, target.lanes)
    require(whole, f"joins whole warps of the kernel's {kernel.threads} threads, found {threads}")


class Barrier(ThreadOp, dialect=Simt, name="barrier", effects=Effects(synchronizes=Scope.WORKGROUP)):
    """Barrier `id` among `threads` threads, which orders their ordinary shared accesses and waits for no copy.

    Barrier 0 is the whole workgroup's, and the only one on gfx950.
    """

    id: int
    threads: int

    def check_within(self, kernel: Kernel, target: Target) -> None:
        require_range(self, "id", 0, 15 if target.vendor == "nvidia" else 0)
        threads, everyone = self.threads, kernel.threads
        _require_warps(threads, kernel, target)
        require(self.id or threads == everyone, f"with id 0 joins all {everyone} threads, found {threads}")


class TeamBarrier(WarpgroupOp, dialect=Simt, name="team_barrier", effects=Effects(synchronizes=Scope.WORKGROUP)):
    """A `barrier` whose id, from 1 to 15, is known only at run time."""

    id: Value
    threads: int

    def check(self) -> None:
        require_types(self, id="i32")

    def check_within(self, kernel: Kernel, target: Target) -> None:
        _require_warps(self.threads, kernel, target)


class WarpBarrier(ThreadOp, dialect=Simt, name="warp_barrier", effects=Effects(synchronizes=Scope.WARP)):
    """Orders the shared accesses of one warp's lanes."""


class ProxyFence(TmaOp, dialect=Simt, name="proxy_fence", effects=Effects(synchronizes=Scope.THREAD)):
    """fence.proxy.async: orders this thread's ordinary shared accesses before later ones by the async proxy."""


class MbarrierInit(TmaOp, dialect=Simt, name="mbarrier_init", effects=Effects(writes="address")):
    address: Value
    count: int

    def check(self) -> None:
        require_types(self, address="i32")
        require_range(self, "count", 1, _MBARRIER_LIMIT)


class MbarrierInitFence(TmaOp, dialect=Simt, name="mbarrier_init_fence", effects=Effects(synchronizes=Scope.THREAD)):
    """fence.mbarrier_init: lets TMA see the mbarriers that this thread has initialised."""


class MbarrierExpect(TmaOp, dialect=Simt, name="mbarrier_expect", effects=Effects(writes="address")):
    """Arrives, and adds `bytes` to what the current phase waits for."""

    address: Value
    bytes: int

    def check(self) -> None:
        require_types(self, address="i32")
        require_range(self, "bytes", 0, _MBARRIER_LIMIT)


class MbarrierArrive(TmaOp, dialect=Simt, name="mbarrier_arrive", effects=Effects(writes="address")):
    address: Value

    def check(self) -> None:
        require_types(self, address="i32")


class MbarrierWait(
    TmaOp, dialect=Simt, name="mbarrier_wait", effects=Effects(reads="address", synchronizes=Scope.WORKGROUP)
):
    """Waits until the current phase's parity differs from the i32 `parity`."""

    address: Value
    parity: Value

    def check(self) -> None:
        require_types(self, address="i32", parity="i32")


class _GridOp(ThreadOp, effects=Effects(synchronizes=Scope.GRID)):
    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.dependent_launch


class GridWait(_GridOp, dialect=Simt, name="grid_wait"):
    """griddepcontrol.wait: the grids launched before this one have ended, and their stores can be seen.

    A kernel that holds this op may start before they end. Until the op, it must not touch what they write, nor write
    what they read.
    """

    def check_within(self, kernel: Kernel, target: Target) -> None:
        direct = any(isinstance(op, GridWait) for op in kernel.body.blocks[0].operations)
        require(direct, "must stand directly in its kernel, for all threads to run, or have a twin that does")


class LaunchDependents(_GridOp, dialect=Simt, name="launch_dependents"):
    """griddepcontrol.launch_dependents: the next grid may start once every workgroup has run this op or ended."""
