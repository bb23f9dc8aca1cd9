"""Writes to computed places in a one-dimensional buffer. A place outside the buffer is skipped."""

from trilith.dialect.definition import Result, Value, require
from trilith.dialect.tile.memory import require_buffer
from trilith.dialect.tile.structure import KernelOp
from trilith.dialect.tile.types import (
    Tile,
    element_type,
    has_layout,
    register_layout,
    require_kind,
    require_layout,
    shape_of,
)


class IndexedOp(KernelOp):
    buffer: Value
    places: Value
    values: Value

    def check(self) -> None:
        require_buffer(self.buffer)
        require_kind(self.places, "places")
        require_kind(self.values, "values")
        flat = self.buffer.type.rank == 1 and self.buffer.type.element_type == element_type(self.values)
        require(flat, f"needs a vector of {element_type(self.values)}, found {self.buffer.type}")
        one_each = shape_of(self.places) == shape_of(self.values) and str(element_type(self.places)) == "i32"
        require(one_each, f"needs an i32 place for each value, found {self.places.type}")
        if has_layout(self.values):
            require_layout(self.places, "places", register_layout(self.values))


class Scatter(IndexedOp, dialect=Tile, name="scatter"):
    """Of several values for one place, any may be kept."""


class AtomicAdd(IndexedOp, dialect=Tile, name="atomic_add"):
    """Adds i32 values, and gives what each place held before; 0 for a place that is skipped."""

    result: Result

    def check(self) -> None:
        super().check()
        integers = str(element_type(self.values)) == "i32" and self.result.type == self.values.type
        require(integers, f"adds i32 values and gives their type, found {self.values.type} and {self.result.type}")
        if has_layout(self.values):
            require(all(register_layout(self.values).threads.bases), "needs an element of its own in every thread")
