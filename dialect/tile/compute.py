"""Making, combining and reshaping tiles. Elementwise work is done by `arith` and `math` ops."""

from collections.abc import Sequence

from trilith.dialect.definition import Ints, Result, Value, require
from trilith.dialect.layout import Conversion, RegisterLayout, classify
from trilith.dialect.layout.linear import axis_mask
from trilith.dialect.mlir import ir
from trilith.dialect.structure import producer
from trilith.dialect.tile.structure import KernelOp
from trilith.dialect.tile.types import (
    SharedType,
    Tile,
    element_type,
    has_layout,
    is_shared,
    register_layout,
    require_kind,
    require_layout,
    require_same_element,
    shape_of,
    shared_layout,
)

REDUCTIONS = ("sum", "max", "min")


def _require_axis(axis: int) -> None:
    require(axis in (0, 1), f"axis must be 0 or 1, found {axis}")


def _require_numbers(source: Value) -> None:
    require(str(element_type(source)) != "i1", "combines numbers, found i1")


class Splat(KernelOp, dialect=Tile, name="splat", pure=True):
    value: Value
    result: Result

    def check(self) -> None:
        require_kind(self.result, "the result")
        require(self.value.type == element_type(self.result), f"cannot fill {self.result.type} with {self.value.type}")


class Iota(KernelOp, dialect=Tile, name="iota", pure=True):
    """Each element's row number, or column number."""

    axis: int
    result: Result

    def check(self) -> None:
        require_kind(self.result, "the result")
        _require_axis(self.axis)
        require(str(element_type(self.result)) == "i32", f"gives i32, found {self.result.type}")


class UnaryOp(KernelOp):
    """One register tile to another of the same element type. No data leaves its thread, except as an op says."""

    source: Value

    def check(self) -> None:
        require_kind(self.source, "the source")
        require_kind(self.result, "the result")
        require_same_element(self.source, self.result)
        require(has_layout(self.source) == has_layout(self.result), "needs a layout on both tiles or on neither")

    def _require_shape(self, fits: bool) -> None:
        require(fits, "cannot make {}x{} from {}x{}".format(*shape_of(self.result), *shape_of(self.source)))


class Broadcast(UnaryOp, dialect=Tile, name="broadcast", pure=True):
    """Repeats along the axes of extent 1."""

    result: Result

    def check(self) -> None:
        super().check()
        self._require_shape(
            all(old in (1, new) for old, new in zip(*map(shape_of, (self.source, self.result)), strict=True))
        )
        if has_layout(self.result):
            require_layout(self.source, "the source", register_layout(self.result).resized(shape_of(self.source)))


class NarrowingOp(UnaryOp):
    """An op whose result is laid out as its source is, provided that the source has a workable layout."""

    def workable(self, layout: RegisterLayout) -> RegisterLayout:
        """The nearest layout of the source that the op can work on."""
        raise NotImplementedError

    def narrowed(self, layout: RegisterLayout) -> RegisterLayout:
        """The layout of the result, for a workable layout of the source."""
        return layout.resized(shape_of(self.result))

    def _check_layouts(self) -> None:
        if has_layout(self.result):
            layout = register_layout(self.source)
            require_layout(self.source, "the source", self.workable(layout))
            require_layout(self.result, "the result", self.narrowed(layout))


class Reduce(NarrowingOp, dialect=Tile, name="reduce", pure=True):
    """Combines along an axis, which is kept with extent 1. Lanes exchange data, warps do not."""

    kind: str
    axis: int
    result: Result

    def workable(self, layout: RegisterLayout) -> RegisterLayout:
        return layout.within_warps(axis_mask(layout.shape, self.axis))

    def check(self) -> None:
        super().check()
        _require_axis(self.axis)
        _require_numbers(self.source)
        require(self.kind in REDUCTIONS, f"kind must be one of {', '.join(REDUCTIONS)}, found '{self.kind}'")
        rows, columns = shape_of(self.source)
        self._require_shape(shape_of(self.result) == ((rows, 1) if self.axis else (1, columns)))
        self._check_layouts()


class Fold(NarrowingOp, dialect=Tile, name="fold", pure=True):
    """Each row of the result is the sum of `group` consecutive rows. Lanes exchange data, warps do not."""

    result: Result

    @property
    def group(self) -> int:
        return shape_of(self.source)[0] // shape_of(self.result)[0]

    def workable(self, layout: RegisterLayout) -> RegisterLayout:
        return layout.within_warps((self.group - 1) * layout.shape[1])

    def narrowed(self, layout: RegisterLayout) -> RegisterLayout:
        return layout.folded(self.group)

    def check(self) -> None:
        super().check()
        _require_numbers(self.source)
        self._require_shape(self.group >= 1 and shape_of(self.result)[1] == shape_of(self.source)[1])
        self._check_layouts()


class Scan(NarrowingOp, dialect=Tile, name="scan", pure=True):
    """Running sums along an axis, each including its own element. Lanes exchange data, warps do not."""

    axis: int
    result: Result

    def workable(self, layout: RegisterLayout) -> RegisterLayout:
        return layout.within_warps(axis_mask(layout.shape, self.axis))

    def check(self) -> None:
        super().check()
        _require_axis(self.axis)
        _require_numbers(self.source)
        self._require_shape(shape_of(self.result) == shape_of(self.source))
        self._check_layouts()


def _outside(part: tuple[int, int], whole: tuple[int, int]) -> int:
    """The bits of an index into `whole` that tell its parts of shape `part` from each other."""
    return (whole[0] - part[0]) * whole[1] | (whole[1] - part[1])


class Slice(NarrowingOp, dialect=Tile, name="slice", pure=True):
    """The part that starts at `offsets`, which are multiples of its extents."""

    offsets: Ints
    result: Result

    def workable(self, layout: RegisterLayout) -> RegisterLayout:
        return layout.within_threads(_outside(shape_of(self.result), layout.shape))

    def check(self) -> None:
        super().check()
        require(len(self.offsets) == 2, f"needs two offsets, found {len(self.offsets)}")
        for offset, part, whole in zip(self.offsets, shape_of(self.result), shape_of(self.source), strict=True):
            require(offset in range(0, whole - part + 1, part), f"cannot take {part} of {whole} from offset {offset}")
        self._check_layouts()


class Concat(KernelOp, dialect=Tile, name="concat", pure=True):
    """Equal tiles, side by side along an axis."""

    parts: Sequence[Value]
    axis: int
    result: Result

    def workable(self, layout: RegisterLayout) -> RegisterLayout:
        """The nearest layout of the result that the op can make."""
        return layout.within_threads(_outside(shape_of(self.parts[0]), layout.shape))

    def check(self) -> None:
        require_kind(self.result, "the result")
        _require_axis(self.axis)
        require(len({part.type for part in self.parts}) == 1, "needs one or more parts of one type")
        require_kind(self.parts[0], "a part")
        require_same_element(self.parts[0], self.result)
        shape = list(shape_of(self.parts[0]))
        shape[self.axis] *= len(self.parts)
        require(tuple(shape) == shape_of(self.result), f"gives {shape[0]}x{shape[1]}, found {self.result.type}")
        if has_layout(self.result):
            require_layout(self.result, "the result", register_layout(self.parts[0]).resized(shape_of(self.result)))


class Transpose(KernelOp, dialect=Tile, name="transpose", pure=True):
    """Another view of the same registers, or of the same shared memory."""

    source: Value
    result: Result

    def check(self) -> None:
        require_kind(self.source, "the source", ir.RankedTensorType, SharedType)
        require_kind(self.result, "the result", type(self.source.type))
        require_same_element(self.source, self.result)
        require(
            shape_of(self.result) == shape_of(self.source)[::-1], f"must swap the extents, found {self.result.type}"
        )
        if has_layout(self.result) and is_shared(self.result):
            require(shared_layout(self.result) == shared_layout(self.source).transposed(), "must keep every offset")
        elif has_layout(self.result):
            require_layout(self.result, "the result", register_layout(self.source).transposed())


def storage_of(shared: Value) -> Value:
    """The shared tile of which `shared` is a view."""
    source = producer(shared)
    return storage_of(source.source) if isinstance(source, Transpose) else shared


class Convert(UnaryOp, dialect=Tile, name="convert", pure=True):
    """The same tile in another layout. Where nothing else decides one side, that side suits wide global accesses.

    Layout inference leaves only conversions between the lanes of a warp: the others become a store and a load.
    """

    result: Result

    def check(self) -> None:
        super().check()
        self._require_shape(shape_of(self.result) == shape_of(self.source))
        if has_layout(self.result):
            source, result = register_layout(self.source), register_layout(self.result)
            direct = classify(source, result) != Conversion.SHARED
            require(direct, f"needs a trip through shared memory\n  from: {source}\n  to:   {result}")


class Coalesce(UnaryOp, dialect=Tile, name="coalesce", pure=True):
    """The same tile, with each warp's part spread over its lanes anew, so that they hold neighbouring runs of a row.

    It makes global accesses to a product's result wide. A trip through shared memory needs no barrier between warps.
    """

    result: Result

    def check(self) -> None:
        super().check()
        self._require_shape(shape_of(self.result) == shape_of(self.source))
        require(not has_layout(self.result), "has no place once layouts are inferred")


class Stripe(UnaryOp, dialect=Tile, name="stripe", pure=True):
    """The same tile, with whole columns in each thread, and neighbouring runs of them in neighbouring threads.

    It decides the layout of a body that works down the columns, and has no product to start from.
    """

    result: Result

    def check(self) -> None:
        super().check()
        self._require_shape(shape_of(self.result) == shape_of(self.source))
        require(not has_layout(self.result), "has no place once layouts are inferred")
