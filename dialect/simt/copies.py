"""Copies from global to shared memory that pass no register, and the waits for them."""

from collections.abc import Sequence

from trilith.dialect.definition import Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.simt.kernel import Simt, ThreadOp, TmaOp
from trilith.dialect.simt.types import BUFFER, TENSOR_MAP, require_range, require_types, spelling
from trilith.dialect.targets import Target

IMMEDIATES = 4096  # what the offset field of a buffer instruction can count
_MOST_PENDING = 63  # what either vendor's wait instruction can count


class _CpAsyncOp(ThreadOp):
    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.transport in ("cp.async", "tma")


class _DirectLoadOp(ThreadOp):
    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.transport == "lds"


class AsyncCopy(
    _CpAsyncOp, dialect=Simt, name="async_copy", effects=Effects(reads="buffer", writes="address", starts=True)
):
    """cp.async of 16 bytes; zeros, and no global access, where `mask` is false."""

    address: Value
    buffer: Value
    offset: Value
    mask: Value

    def check(self) -> None:
        require_types(self, address="i32", buffer=BUFFER, offset="i64", mask="i1")


class AsyncCommit(_CpAsyncOp, dialect=Simt, name="async_commit", effects=Effects(synchronizes=Scope.THREAD)):
    """cp.async.commit_group."""


class AsyncWait(_CpAsyncOp, dialect=Simt, name="async_wait", effects=Effects(synchronizes=Scope.THREAD)):
    """cp.async.wait_group: all but this thread's latest `pending` groups have landed."""

    pending: int

    def check(self) -> None:
        require_range(self, "pending", 0, _MOST_PENDING)


class LoadToShared(
    _DirectLoadOp, dialect=Simt, name="load_to_shared", effects=Effects(reads="buffer", writes="address", starts=True)
):
    """A 16-byte buffer load straight into LDS: lane l copies from `base + offset` to `address + 16 l`.

    `address` and the i64 `base` are uniform. The buffer resource spans 2^31 bytes from `base`, so a lane whose i32
    `offset` is negative writes zeros and reads nothing.
    """

    address: Value
    buffer: Value
    base: Value
    offset: Value

    def check(self) -> None:
        require_types(self, address="i32", buffer=BUFFER, base="i64", offset="i32")


class SizedLoadToShared(
    _DirectLoadOp,
    dialect=Simt,
    name="sized_load_to_shared",
    effects=Effects(reads="buffer", writes="address", starts=True),
):
    """As `load_to_shared`, but the resource spans only a uniform `size` bytes. A lane past those writes zeros too.

    `immediate` is added to both `offset` and `address`, so loads that differ in it need no new value in M0.
    """

    address: Value
    buffer: Value
    base: Value
    offset: Value
    size: Value
    immediate: int

    def check(self) -> None:
        require_types(self, address="i32", buffer=BUFFER, base="i64", offset="i32", size="i32")
        require_range(self, "immediate", 0, IMMEDIATES - 1)


class GatherToShared(
    _DirectLoadOp, dialect=Simt, name="gather_to_shared", effects=Effects(reads="buffer", writes="address", starts=True)
):
    """As `load_to_shared`, but a lane's `offset` reaches the whole buffer. It writes zeros where `mask` is false."""

    address: Value
    buffer: Value
    offset: Value
    mask: Value

    def check(self) -> None:
        require_types(self, address="i32", buffer=BUFFER, offset="i64", mask="i1")


class LoadWait(_DirectLoadOp, dialect=Simt, name="load_wait", effects=Effects(synchronizes=Scope.THREAD)):
    """s_waitcnt vmcnt: all but this wave's latest `pending` (at most 63) loads into LDS have landed."""

    pending: int

    def check(self) -> None:
        require_range(self, "pending", 0, _MOST_PENDING)


class TensorCopy(
    TmaOp,
    dialect=Simt,
    name="tensor_copy",
    effects=Effects(reads="tensor_map", writes="address barrier", starts=True, async_proxy=True),
):
    """A TMA load of one box, which completes on the mbarrier at `barrier`. Coordinates run innermost first.

    `cached_percent` is as for `tile.view`.
    """

    address: Value
    tensor_map: Value
    barrier: Value
    coordinates: Sequence[Value]
    cached_percent: int = 100

    def check(self) -> None:
        require_range(self, "cached_percent", 0, 100)
        require_types(self, address="i32", tensor_map=TENSOR_MAP, barrier="i32")
        found = [spelling(value.type) for value in self.coordinates]
        require(1 <= len(found) <= 5, f"needs 1 to 5 coordinates, found {len(found)}")
        require(set(found) == {"i32"}, f"coordinates must be i32, found {', '.join(found)}")
