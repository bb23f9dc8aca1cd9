"""Moving tiles between global memory, shared memory and registers."""

from collections.abc import Sequence
from math import prod

from trilith.dialect.definition import Ints, Result, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.mlir import ir
from trilith.dialect.strides import is_strided, merged_type
from trilith.dialect.structure import producer
from trilith.dialect.tile.structure import KernelOp, team_of
from trilith.dialect.tile.types import (
    BoxType,
    SharedType,
    Tile,
    contents,
    element_type,
    has_layout,
    is_shared,
    is_tile,
    register_layout,
    require_i32,
    require_kind,
    require_layout,
    require_same_element,
    shape_of,
    shared_layout,
)

UNPLACED = -1  # the offset of shared memory that is not allocated yet


def require_buffer(value: Value) -> None:
    is_argument = isinstance(value.type, ir.MemRefType) and isinstance(producer(value), Merge | None)
    require(is_argument, f"needs a memref argument of the kernel, found {value.type}")


class Merge(KernelOp, dialect=Tile, name="merge", pure=True):
    """A strided buffer with its axes merged, in `groups` of these lengths, whatever their strides.

    Such an axis is *uneven*: it has no one stride, and each access divides to find its place in the group.
    """

    source: Value
    groups: Ints
    result: Result

    def check(self) -> None:
        source = self.source.type
        is_argument = isinstance(source, ir.MemRefType) and is_strided(source) and producer(self.source) is None
        require(is_argument, f"needs a strided memref argument of the kernel, found {source}")
        expected = merged_type(source, self.groups)
        require(self.result.type == expected, f"must give {expected}, found {self.result.type}")


def unmerged(buffer: Value) -> Value:
    """The kernel's argument."""
    return merge.source if isinstance(merge := producer(buffer), Merge) else buffer


def uneven_axes(buffer: Value) -> list[int]:
    groups = merge.groups if isinstance(merge := producer(buffer), Merge) else ()
    return [axis for axis, length in enumerate(groups) if length > 1]


class Size(KernelOp, dialect=Tile, name="size", pure=True):
    """A buffer's extent along one axis."""

    buffer: Value
    axis: int
    result: Result

    def check(self) -> None:
        require_buffer(self.buffer)
        require(0 <= self.axis < self.buffer.type.rank, f"has no axis {self.axis} in {self.buffer.type}")
        require_i32(self.result, "the result")


class View(KernelOp, dialect=Tile, name="view", pure=True):
    """The box of `buffer` that starts at `origins`.

    An element is *valid* if it lies inside the buffer and, on each of the `limited` axes, before that axis's limit.
    A box may start before the buffer, as it may end after it. Elements that are not valid read as zero and are never
    written, so no value that a kernel computes can take an access out of bounds.

    With `rows`, a vector of i32, the first axis runs along that list, and so do its origin and limit. Each entry names
    a place on the buffer's first axis, and must lie inside the buffer too. The list may also be a column in shared
    memory, which the kernel has worked out. It is read by each op that takes the box.

    A `cached_percent` below 100 is a hint for copies by TMA: the L2 cache is to evict all other lines first. The
    hardware chooses the lines that stay. With 0, the hint holds for NVIDIA's loads and stores too.
    """

    buffer: Value
    origins: Sequence[Value]
    limits: Sequence[Value]
    rows: Value | None
    limited: Ints = ()
    cached_percent: int = 100
    result: Result

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(contents(self.result.type).shape)

    def check(self) -> None:
        require_buffer(self.buffer)
        require_kind(self.result, "the result", BoxType)
        rank = self.buffer.type.rank
        require(len(self.origins) == len(self.extents) == rank, f"needs {rank} origins and a box of rank {rank}")
        require(element_type(self.result) == self.buffer.type.element_type, "must keep the buffer's element type")
        axes = list(self.limited)
        ordered = axes == sorted(set(axes) & set(range(rank))) and len(axes) == len(self.limits)
        require(ordered, f"needs one limit for each limited axis, ascending, found axes {axes}")
        for value in (*self.origins, *self.limits):
            require_i32(value, "an origin or limit")
        require(0 <= self.cached_percent <= 100, f"cached_percent must be 0 to 100, found {self.cached_percent}")
        if self.rows is not None:
            self._check_list(self.rows)

    @property
    def shared_list(self) -> Value | None:
        return self.rows if self.rows is not None and is_shared(self.rows) else None

    def _check_list(self, rows: Value) -> None:
        if is_shared(rows):
            require(isinstance(producer(rows), Alloc), "needs a shared list that comes straight from a 'tile.alloc'")
            require(not team_of(self).producer_registers, "cannot take a shared list in a kernel with a producer")
            in_order = not has_layout(rows) or shared_layout(rows).keeps_runs(shape_of(rows)[0])
            flat, element = shape_of(rows)[1] == 1 and in_order, element_type(rows)
        else:
            require_buffer(rows)
            flat, element = rows.type.rank == 1 and not is_strided(rows.type), rows.type.element_type
        is_list = flat and str(element) == "i32" and self.buffer.type.rank > 1
        require(is_list, f"takes a vector of i32 as the rows of a buffer of rank 2 or more, found {rows.type}")


def view_of(box: Value) -> View:
    view = producer(box)
    require(isinstance(view, View), "needs a box that comes straight from a 'tile.view'")
    assert isinstance(view, View)
    return view


def require_fits(place: Value, tile: Value) -> None:
    """Checks that a box or a shared tile holds just the elements of `tile`."""
    require_same_element(place, tile)
    if is_shared(place):
        fits = shape_of(place) == shape_of(tile)
    else:
        require(str(element_type(place)) != "i1", "moves no tile of i1 in global memory, only scalars")
        fits = prod(view_of(place).extents) == prod(shape_of(tile))
    require(fits, f"cannot move {contents(tile.type)} to or from {place.type}")


class Alloc(KernelOp, dialect=Tile, name="alloc", effects=Effects(allocates="result")):
    """A tile of shared memory, unwritten."""

    offset: int = UNPLACED
    result: Result

    def check(self) -> None:
        require_kind(self.result, "the result", SharedType)


class Load(KernelOp, dialect=Tile, name="load", effects=Effects(reads="source")):
    """A box or a shared tile, into registers. A box of one element may be loaded as a scalar."""

    source: Value
    result: Result

    def check(self) -> None:
        require_kind(self.source, "the source", BoxType, SharedType)
        if is_tile(self.result) or is_shared(self.source):
            require_kind(self.result, "the result")
            require_fits(self.source, self.result)
        else:
            single = prod(view_of(self.source).extents) == 1 and element_type(self.source) == self.result.type
            require(single, f"cannot load {self.result.type} from {self.source.type}")


class Gather(KernelOp, dialect=Tile, name="gather", effects=Effects(reads="buffer")):
    """Row i of the result is `buffer[rows[i], column:]`, with zeros for what lies outside the buffer."""

    buffer: Value
    rows: Value
    column: Value
    result: Result

    def check(self) -> None:
        require_buffer(self.buffer)
        require_kind(self.rows, "rows")
        require_kind(self.result, "the result")
        require_i32(self.column, "the column")
        matrix = self.buffer.type.rank == 2 and self.buffer.type.element_type == element_type(self.result)
        require(matrix, f"needs a matrix of {element_type(self.result)}, found {self.buffer.type}")
        require(1 not in uneven_axes(self.buffer), "needs a matrix whose columns have one stride")
        one_each = shape_of(self.rows) == (shape_of(self.result)[0], 1) and str(element_type(self.rows)) == "i32"
        require(one_each, f"needs a column of i32 with one number for each row, found {self.rows.type}")
        if has_layout(self.result):
            require_layout(self.rows, "rows", register_layout(self.result).resized(shape_of(self.rows)))


class StoreOp(KernelOp, effects=Effects(writes="destination")):
    value: Value
    destination: Value

    def check(self) -> None:
        require_kind(self.value, "the value")
        require_kind(self.destination, "the destination", BoxType, SharedType)


class Store(StoreOp, dialect=Tile, name="store"):
    """Registers, into a box or a shared tile."""

    def check(self) -> None:
        super().check()
        require_fits(self.destination, self.value)


class CopyOp(KernelOp, effects=Effects(reads="source", writes="destination")):
    source: Value
    destination: Value

    def check(self) -> None:
        require_kind(self.source, "the source", BoxType)
        require_kind(self.destination, "the destination", SharedType)
        require_fits(self.source, self.destination)


class Copy(CopyOp, dialect=Tile, name="copy"):
    """A box, into a shared tile. As the whole of a `produce`, it becomes the target's asynchronous copy."""
