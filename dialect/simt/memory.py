"""Loads and stores, between a thread's registers and global or shared memory."""

from trilith.dialect.definition import InvalidError, Result, Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.simt.kernel import Kernel, Simt, ThreadOp
from trilith.dialect.simt.types import BUFFER, contents, require_types
from trilith.dialect.targets import Target


def _require_access(value: Value) -> None:
    element, _, bits = contents(value.type)
    if element == "i1" or bits not in (8, 16, 32, 64, 128):
        raise InvalidError(f"moves 1, 2, 4, 8 or 16 bytes of whole-byte elements, found {value.type}")


def _require_matrices(instruction: str, known: tuple[str, ...], value: Value, target: Target) -> None:
    require(instruction in known, f"has no instruction '{instruction}' on {target.name}")
    # A lane has two elements of each of NVIDIA's 8 x 8 matrices, and four of AMD's.
    count = 2 * int(instruction.split(".")[1].removeprefix("x")) if target.vendor == "nvidia" else 4
    _, length, bits = contents(value.type)
    if (length, bits) != (count, 16 * count):
        raise InvalidError(f"moves {count} 16-bit elements with {instruction}, found {value.type}")


class Load(ThreadOp, dialect=Simt, name="load", effects=Effects(reads="buffer")):
    """A vector of 1, 2, 4, 8 or 16 bytes from global memory; zeros, and no access, where `mask` is false.

    `streaming` is a hint that the caches should evict its line first.
    """

    buffer: Value
    offset: Value
    mask: Value
    result: Result
    streaming: bool = False

    def check(self) -> None:
        require_types(self, buffer=BUFFER, offset="i64", mask="i1")
        _require_access(self.result)


class Store(ThreadOp, dialect=Simt, name="store", effects=Effects(writes="buffer")):
    """The counterpart of `load`."""

    value: Value
    buffer: Value
    offset: Value
    mask: Value
    streaming: bool = False

    def check(self) -> None:
        require_types(self, buffer=BUFFER, offset="i64", mask="i1")
        _require_access(self.value)


class _BufferOp(ThreadOp):
    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.buffer_resources


class BufferLoad(_BufferOp, dialect=Simt, name="buffer_load", effects=Effects(reads="buffer")):
    """A vector from `base + offset`, through a buffer resource that spans 2^31 bytes from the uniform i64 `base`.

    A lane whose i32 `offset` is negative is out of range, and reads zeros.
    """

    buffer: Value
    base: Value
    offset: Value
    result: Result

    def check(self) -> None:
        require_types(self, buffer=BUFFER, base="i64", offset="i32")
        _require_access(self.result)


class BufferStore(_BufferOp, dialect=Simt, name="buffer_store", effects=Effects(writes="buffer")):
    """The counterpart of `buffer_load`. A lane that is out of range writes nothing."""

    value: Value
    buffer: Value
    base: Value
    offset: Value

    def check(self) -> None:
        require_types(self, buffer=BUFFER, base="i64", offset="i32")
        _require_access(self.value)


class AtomicAdd(ThreadOp, dialect=Simt, name="atomic_add", effects=Effects(reads="buffer", writes="buffer")):
    """Adds to an i32 in global memory and gives what it held; 0, and no access, where `mask` is false.

    It is indivisible across the device, and orders no other access.
    """

    value: Value
    buffer: Value
    offset: Value
    mask: Value
    result: Result

    def check(self) -> None:
        require_types(self, value="vector<1xi32>", buffer=BUFFER, offset="i64", mask="i1", result="vector<1xi32>")


class SharedLoad(ThreadOp, dialect=Simt, name="shared_load", effects=Effects(reads="address")):
    """A vector of 1, 2, 4, 8 or 16 bytes."""

    address: Value
    result: Result

    def check(self) -> None:
        require_types(self, address="i32")
        _require_access(self.result)


class SharedStore(ThreadOp, dialect=Simt, name="shared_store", effects=Effects(writes="address")):
    value: Value
    address: Value
    mask: Value

    def check(self) -> None:
        require_types(self, address="i32", mask="i1")
        _require_access(self.value)


class MatrixLoad(ThreadOp, dialect=Simt, name="matrix_load", effects=Effects(reads="address", synchronizes=Scope.WARP)):
    """One of the target's `matrix_loads`. The result lists its 16-bit elements in register order, low half first."""

    address: Value
    instruction: str
    result: Result

    def check(self) -> None:
        require_types(self, address="i32")

    def check_within(self, kernel: Kernel, target: Target) -> None:
        _require_matrices(self.instruction, target.matrix_loads, self.result, target)


class MatrixStore(
    ThreadOp, dialect=Simt, name="matrix_store", effects=Effects(writes="address", synchronizes=Scope.WARP)
):
    """One of the target's `matrix_stores`."""

    value: Value
    address: Value
    instruction: str

    def check(self) -> None:
        require_types(self, address="i32")

    def check_within(self, kernel: Kernel, target: Target) -> None:
        _require_matrices(self.instruction, target.matrix_stores, self.value, target)
