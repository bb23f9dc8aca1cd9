"""The `plan` dialect: what the host does in one call of a compiled program.

Below the composite level a module holds its kernels and one `func.func`, the plan. Its arguments and results are
contiguous memrefs whose first element is 16-byte aligned, but for arguments that are marked `trilith.strided`. Besides
the ops here, it may hold `memref.dim`, `memref.alloc`, `cf.assert` on sizes, and `arith` ops on `index` and `i1`.
"""

from collections.abc import Sequence

from trilith.dialect.definition import Ints, Op, Result, Symbol, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.mlir import ext, ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.strides import is_aligned, is_strided, merged_type
from trilith.dialect.structure import name_of, producer, users


class Plan(ext.Dialect, name="plan"):  # type: ignore[call-arg]
    pass


class TensorMapType(ext.Type, dialect=Plan, name="tensor_map"):  # type: ignore[call-arg]
    """An encoded CUtensorMap."""


def _require_indices(values: Sequence[Value], what: str) -> None:
    for value in values:
        require(isinstance(value.type, ir.IndexType), f"{what} must be of type index, found {value.type}")


class Multiprocessors(Op, dialect=Plan, name="multiprocessors", pure=True):
    """How many multiprocessors the device has, which sizes a persistent grid."""

    result: Result

    def check(self) -> None:
        _require_indices([self.result], "the result")


class Turn(Op, dialect=Plan, name="turn", pure=True):
    """Each run of consecutive launches that take a turn of the same `count` is a loop, which runs so many times.

    The turn is 0 the first time, then 1 and so on. Only launches may use it, as an argument.
    """

    count: Value
    result: Result

    def check(self) -> None:
        _require_indices([self.count, self.result], "the count and the result")
        others = [name_of(op) for op in users(self.result) if not name_of(op).endswith(".launch")]
        require(not others, f"may only be an argument of launches, found a use by {', '.join(others)}")


class Reshape(Op, dialect=Plan, name="reshape", pure=True):
    """The same elements in another shape. `sizes` gives the result's dynamic dimensions.

    A strided memref can only have its axes merged, in `groups` of these lengths. Within a group, each axis must follow
    the next.
    """

    source: Value
    sizes: Sequence[Value]
    result: Result
    groups: Ints = ()

    def check(self) -> None:
        source, result = self.source.type, self.result.type
        require(isinstance(source, ir.MemRefType) and isinstance(result, ir.MemRefType), "reshapes memrefs only")
        require(source.element_type == result.element_type, f"cannot change the element type, found {result}")
        dynamic = sum(map(result.is_dynamic_dim, range(result.rank)))
        require(len(self.sizes) == dynamic, f"needs {dynamic} sizes for {result}, found {len(self.sizes)}")
        _require_indices(self.sizes, "sizes")
        if self.groups or is_strided(source) or is_strided(result):
            expected = merged_type(source, self.groups)
            require(result == expected, f"must give {expected}, found {result}")


class Stride(Op, dialect=Plan, name="stride", pure=True):
    """How many elements lie from one place to the next along an axis of a strided memref. It may be 0 at size 1."""

    source: Value
    axis: int
    result: Result

    def check(self) -> None:
        source = self.source.type
        require(isinstance(source, ir.MemRefType) and is_strided(source), f"needs a strided memref, found {source}")
        require(0 <= self.axis < source.rank, f"has no axis {self.axis} in {source}")
        _require_indices([self.result], "the result")


class Offset(Op, dialect=Plan, name="offset", pure=True):
    """How many elements lie from the aligned address that a launch passes to an unaligned memref's first."""

    source: Value
    result: Result

    def check(self) -> None:
        source = self.source.type
        is_unaligned = isinstance(source, ir.MemRefType) and not is_aligned(source)
        require(is_unaligned, f"needs a memref with a dynamic offset, found {source}")
        _require_indices([self.result], "the result")


def allocation_of(buffer: Value) -> Value:
    """The function's argument, or the result of `memref.alloc`, that a buffer on the host is a view of."""
    while (op := producer(buffer)) is not None and (isinstance(op, Reshape) or name_of(op) == "memref.cast"):
        buffer = op.operands[0]
    return buffer


class EncodeTensorMap(Op, dialect=Plan, name="encode_tensor_map", pure=True):
    """A call of cuTensorMapEncodeTiled: no interleave, unit element strides, zero fill.

    Dimensions run innermost first, as the driver takes them. `strides` are in bytes and leave out the innermost.
    The map's base address is the buffer's. Strides may repeat, and addresses wrap at 64 bits: that is how a copy is
    clipped short of the buffer's edge (see `lowering/simt/tensor_maps.py`).
    """

    source: Value
    sizes: Sequence[Value]
    strides: Sequence[Value]
    box: Ints
    swizzle: int = 0  # 0, 32, 64 or 128 bytes
    result: Result

    def check(self) -> None:
        require(isinstance(self.source.type, ir.MemRefType), f"maps a memref, found {self.source.type}")
        require(isinstance(self.result.type, TensorMapType), f"gives a !plan.tensor_map, found {self.result.type}")
        _require_indices([*self.sizes, *self.strides], "sizes and strides")
        rank = len(self.box)
        require(1 <= rank <= 5, f"rank must be 1 to 5, found {rank}")
        require((len(self.sizes), len(self.strides)) == (rank, rank - 1), f"needs {rank} sizes and {rank - 1} strides")
        require(all(1 <= extent <= 256 for extent in self.box), f"box extents must be 1 to 256, found {self.box}")
        require(self.swizzle in (0, 32, 64, 128), f"swizzle must be 0, 32, 64 or 128, found {self.swizzle}")
        row = self.box[0] * element_bytes(self.source.type)
        fits = row % 16 == 0 and (self.swizzle == 0 or row <= self.swizzle)
        require(fits, f"a box row must be a multiple of 16 bytes within the swizzle, found {row} bytes")


class Launch(Op, dialect=Plan, name="launch", effects=Effects(reads="arguments", writes="arguments")):
    """Runs a kernel on a one-dimensional grid. With no blocks it does nothing, and its tensor maps are not encoded.

    A memref is passed as a pointer, an index as an i32 (a call whose sizes do not fit is refused), and a tensor map
    by value.
    """

    blocks: Value
    arguments: Sequence[Value]
    kernel: Symbol
    threads: int
    shared_bytes: int = 0

    def check(self) -> None:
        _require_indices([self.blocks], "the block count")
        require(1 <= self.threads <= 1024, f"threads must be 1 to 1024, found {self.threads}")
        require(self.shared_bytes >= 0, f"shared_bytes must not be negative, found {self.shared_bytes}")
        for argument in self.arguments:
            passable = isinstance(argument.type, ir.MemRefType | ir.IndexType | TensorMapType)
            require(passable, f"passes memrefs, indices and tensor maps, found {argument.type}")
