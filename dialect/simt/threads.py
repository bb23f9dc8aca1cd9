"""A thread's place in the grid, and its dealings with the other lanes of its warp."""

from trilith.dialect.definition import Result, Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.simt.kernel import Kernel, Simt, ThreadOp, WarpgroupOp, require_warpgroups
from trilith.dialect.simt.types import contents, require_range, require_types, spelling
from trilith.dialect.targets import Target


class _GridOp(ThreadOp):
    def check(self) -> None:
        require_types(self, result="i32")


class ThreadId(_GridOp, dialect=Simt, name="thread_id", pure=True):
    result: Result


class BlockId(_GridOp, dialect=Simt, name="block_id", pure=True):
    result: Result


class BlockCount(_GridOp, dialect=Simt, name="block_count", pure=True):
    result: Result


class Uniform(ThreadOp, dialect=Simt, name="uniform", effects=Effects(synchronizes=Scope.WARP)):
    """An i32 on which the whole warp agrees, stated so that it may live in a scalar register."""

    value: Value
    result: Result

    def check(self) -> None:
        require_types(self, value="i32", result="i32")


class ScheduleBarrier(ThreadOp, dialect=Simt, name="schedule_barrier", effects=Effects(synchronizes=Scope.THREAD)):
    """A use of a vector that changes nothing, so that the back end computes it no later than here."""

    value: Value

    def check(self) -> None:
        require(contents(self.value.type).element == "f32", f"needs f32 elements, found {self.value.type}")


class Elect(WarpgroupOp, dialect=Simt, name="elect", effects=Effects(synchronizes=Scope.WARP)):
    """True in one lane of the warp, always the same one."""

    result: Result

    def check(self) -> None:
        require_types(self, result="i1")


class ShuffleXor(ThreadOp, dialect=Simt, name="shuffle_xor", effects=Effects(synchronizes=Scope.WARP)):
    """The vector that lane `lane ^ mask` holds: one instruction for each 32 bits. The whole warp takes part.

    A mask of 0 gives the lane's own vector, in a way that no optimiser sees through.
    """

    value: Value
    mask: int
    result: Result

    def check(self) -> None:
        require_types(self, result=spelling(self.value.type))

    def check_within(self, kernel: Kernel, target: Target) -> None:
        require_range(self, "mask", 0, target.lanes - 1)


class WarpReduce(ThreadOp, dialect=Simt, name="warp_reduce", effects=Effects(synchronizes=Scope.WARP)):
    """Each i32 element's sum, signed max or signed min over the whole warp: one instruction for each element."""

    value: Value
    kind: str
    result: Result

    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.warp_reductions

    def check(self) -> None:
        require(self.kind in ("sum", "max", "min"), f"kind must be one of sum, max, min, found '{self.kind}'")
        require(contents(self.value.type).element == "i32", f"needs i32 elements, found {self.value.type}")
        require_types(self, result=spelling(self.value.type))


class Vote(ThreadOp, dialect=Simt, name="vote", effects=Effects(synchronizes=Scope.WARP)):
    """Whether an i1 is true in any lane of the warp."""

    value: Value
    result: Result

    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.ballots

    def check(self) -> None:
        require_types(self, value="i1", result="i1")


class SetPriority(ThreadOp, dialect=Simt, name="set_priority", effects=Effects(synchronizes=Scope.THREAD)):
    """s_setprio: of the waves that are ready to issue, a SIMD takes the one with the highest `level`, from 0 to 3."""

    level: int

    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.priorities

    def check(self) -> None:
        require_range(self, "level", 0, 3)


class SetRegisters(WarpgroupOp, dialect=Simt, name="set_registers", effects=Effects(synchronizes=Scope.WORKGROUP)):
    """setmaxnreg, for a whole warpgroup."""

    count: int
    increase: bool

    def check(self) -> None:
        require(self.count in range(24, 257, 8), f"count must be 24 to 256 in steps of 8, found {self.count}")

    def check_within(self, kernel: Kernel, target: Target) -> None:
        require_warpgroups(kernel)
