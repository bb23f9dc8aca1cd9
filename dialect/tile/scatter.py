"""Accesses to computed places in a one-dimensional buffer or a shared column. A write outside it is skipped."""

from trilith.dialect.definition import Result, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.mlir import ir
from trilith.dialect.strides import is_strided
from trilith.dialect.tile.memory import require_buffer
from trilith.dialect.tile.structure import KernelOp
from trilith.dialect.tile.types import (
    SharedType,
    Tile,
    element_type,
    has_layout,
    is_shared,
    is_tile,
    register_layout,
    require_i32,
    require_kind,
    require_layout,
    shape_of,
)


def _require_column(shared: Value, element: ir.Type) -> None:
    fits = shape_of(shared)[1] == 1 and element_type(shared) == element
    require(fits, f"needs a shared column of {element}, found {shared.type}")


class Lookup(KernelOp, dialect=Tile, name="lookup", effects=Effects(reads="column")):
    """The elements of a shared column at `places`, a tile or one i32. A place is taken modulo the column's length."""

    column: Value
    places: Value
    result: Result

    def check(self) -> None:
        require_kind(self.column, "the column", SharedType)
        if not is_tile(self.places):
            require_i32(self.places, "the place")
            _require_column(self.column, self.result.type)
            return
        require_kind(self.places, "places")
        require_kind(self.result, "the result")
        _require_column(self.column, element_type(self.result))
        _require_places(self.places, self.result)


def _require_places(places: Value, values: Value) -> None:
    one_each = shape_of(places) == shape_of(values) and str(element_type(places)) == "i32"
    require(one_each, f"needs an i32 place for each value, found {places.type}")
    if has_layout(values):
        require_layout(places, "places", register_layout(values))


class IndexedOp(KernelOp):
    buffer: Value
    places: Value
    values: Value

    def check(self) -> None:
        require_kind(self.places, "places")
        require_kind(self.values, "values")
        if is_shared(self.buffer):
            _require_column(self.buffer, element_type(self.values))
        else:
            require_buffer(self.buffer)
            flat = self.buffer.type.rank == 1 and self.buffer.type.element_type == element_type(self.values)
            require(flat, f"needs a vector of {element_type(self.values)}, found {self.buffer.type}")
            require(not is_strided(self.buffer.type), f"needs a contiguous vector, found {self.buffer.type}")
        _require_places(self.places, self.values)


class Scatter(IndexedOp, dialect=Tile, name="scatter", effects=Effects(writes="buffer")):
    """Of several values for one place of a buffer, any may be kept. In a shared column they would race."""


class AtomicAdd(IndexedOp, dialect=Tile, name="atomic_add", effects=Effects(reads="buffer", writes="buffer")):
    """Adds i32 values, and gives what each place held before; 0 for a place that is skipped."""

    result: Result

    def check(self) -> None:
        require_buffer(self.buffer)
        super().check()
        integers = str(element_type(self.values)) == "i32" and self.result.type == self.values.type
        require(integers, f"adds i32 values and gives their type, found {self.values.type} and {self.result.type}")
        if has_layout(self.values):
            require(all(register_layout(self.values).threads.bases), "needs an element of its own in every thread")
