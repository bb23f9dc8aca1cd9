"""The matrix instructions."""

from collections.abc import Sequence

from trilith.dialect.definition import ElementType, Result, Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.instructions import INSTRUCTIONS
from trilith.dialect.scalars import MMA_TYPES
from trilith.dialect.simt.kernel import Kernel, Simt, ThreadOp, WarpgroupOp, require_warpgroups
from trilith.dialect.simt.types import contents, require_range, require_types, spelling
from trilith.dialect.targets import Target

_BY_ONE_WARP = [name for name, row in INSTRUCTIONS.items() if row.warps == 1]


def _require_native(element: str) -> None:
    require(element in MMA_TYPES, f"multiplies f16 or bf16, found {element}")


def _require_passed_through(values: Sequence[Value], results: Sequence[Value]) -> None:
    same = [value.type for value in values] == [result.type for result in results]
    require(same, "needs one result for each operand, of the same type")


class Mma(ThreadOp, dialect=Simt, name="mma", effects=Effects(synchronizes=Scope.WARP)):
    """D = A B + C by one warp, with fragments in the ISA's own order and an f32 accumulator.

    `instruction` is m16n8k16 or m16n8k8 (mma.sync, row by column), mfma_16x16x32 or mfma_32x32x16, all for
    16-bit operands. mfma_16x16x4 takes f32, and so does m16n8k8_tf32, which ignores the low 13 bits of each.
    """

    a: Value
    b: Value
    c: Value
    instruction: str
    result: Result

    def check(self) -> None:
        instruction, element = self.instruction, contents(self.a.type).element
        require(
            instruction in _BY_ONE_WARP, f"instruction must be one of {', '.join(_BY_ONE_WARP)}, found '{instruction}'"
        )
        row = INSTRUCTIONS[instruction]
        if row.takes_f32:
            element = "f32"
        else:
            _require_native(element)
        a, b, c = row.a.length, row.b.length, row.c.length
        sums = f"vector<{c}xf32>"
        require_types(self, a=f"vector<{a}x{element}>", b=f"vector<{b}x{element}>", c=sums, result=sums)

    def check_within(self, kernel: Kernel, target: Target) -> None:
        offered = self.instruction in (*target.warp_mmas, target.short_mma, target.f32_mma)
        require(offered, f"has no '{self.instruction}' on {target.name}")


class SharedAddress(WarpgroupOp, dialect=Simt, name="shared_address", pure=True):
    """The hardware's address of a shared offset, which is what a matrix descriptor holds."""

    offset: Value
    result: Result

    def check(self) -> None:
        require_types(self, offset="i32", result="i32")


class WarpgroupMma(
    WarpgroupOp,
    dialect=Simt,
    name="warpgroup_mma",
    effects=Effects(reads="a b", synchronizes=Scope.WORKGROUP, async_proxy=True),
):
    """Starts an m64nNk16 product. `c` is a vector<N/2 x f32> that counts only if the i1 `accumulate` is true.

    `b` is an i64 matrix descriptor; `a` is one too, or a vector of 8 elements. A transposed operand has its m or n
    axis contiguous in shared memory, and not its k. Only another such product and register renaming may touch the
    result, until a `warpgroup_wait` hands it back complete.
    """

    a: Value
    b: Value
    c: Value
    accumulate: Value
    element: ElementType
    transpose_a: bool = False
    transpose_b: bool = False
    result: Result

    def check(self) -> None:
        element, a, c = spelling(self.element), spelling(self.a.type), self.c.type
        _require_native(element)
        fragment = f"vector<8x{element}>"
        require(a in ("i64", fragment), f"a must be i64 or {fragment}, found {a}")
        require(a == "i64" or not self.transpose_a, "cannot transpose an operand in registers")
        fits = contents(c).element == "f32" and contents(c).length in range(4, 129, 4)
        require(fits, f"c must be 4 to 128 f32 in steps of 4, found {spelling(c)}")
        require_types(self, b="i64", accumulate="i1", result=spelling(c))

    def check_within(self, kernel: Kernel, target: Target) -> None:
        require_warpgroups(kernel)


class WarpgroupFence(WarpgroupOp, dialect=Simt, name="warpgroup_fence", effects=Effects(synchronizes=Scope.WORKGROUP)):
    """The registers that the next warpgroup products read pass through it, so that no write sinks below it."""

    values: Sequence[Value]
    fenced: Sequence[Result]

    def check(self) -> None:
        _require_passed_through(self.values, self.fenced)


class WarpgroupCommit(
    WarpgroupOp, dialect=Simt, name="warpgroup_commit", effects=Effects(synchronizes=Scope.WORKGROUP)
):
    """Makes one group of the warpgroup products since the last commit."""


class WarpgroupWait(WarpgroupOp, dialect=Simt, name="warpgroup_wait", effects=Effects(synchronizes=Scope.WORKGROUP)):
    """Waits until all but the latest `pending` groups are complete. Their results pass through it."""

    values: Sequence[Value]
    pending: int
    ready: Sequence[Result]

    def check(self) -> None:
        require_range(self, "pending", 0, 7)
        _require_passed_through(self.values, self.ready)
