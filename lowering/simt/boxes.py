"""Addresses and bounds of the elements of a box."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import and_

from trilith.dialect import simt, tile
from trilith.dialect.definition import Value
from trilith.dialect.layout import LinearMap
from trilith.dialect.scalars import integer
from trilith.dialect.structure import constant_of
from trilith.dialect.tile.signs import may_straddle
from trilith.dialect.tile.types import is_shared, shape_of
from trilith.language.arithmetic import Expr, compare, lift, maximum, minimum, where
from trilith.lowering.simt.registers import element_at, vector_type
from trilith.lowering.simt.thread import Thread, evaluate

_OUT_OF_RANGE = -(2**31)
_ENTRY_BYTES = 4


def _origin(view: tile.View, axis: int, thread: Thread) -> Expr:
    origin = thread[view.origins[axis]]
    return origin if axis or thread.zero is None else origin + thread.zero


@dataclass(frozen=True)
class Room:
    """Which elements are valid along one axis, from a place that does not lie before the first."""

    left: Expr  # how many, which may be negative

    def moved(self, steps: Expr) -> "Room":
        return Room(self.left - steps)

    def holds(self, step: Expr | int) -> Expr:
        return compare("lt", step, self.left)

    def holds_any(self, extent: int) -> Expr:
        return self.left > 0


@dataclass(frozen=True)
class Straddle:
    """The same, from a place that may. An unsigned comparison checks both edges."""

    place: Expr
    size: Expr

    def moved(self, steps: Expr) -> "Straddle":
        return Straddle(self.place + steps, self.size)

    def holds(self, step: Expr | int) -> Expr:
        return compare("below", self.place + step, self.size)

    def holds_any(self, extent: int) -> Expr:
        return (self.place > -extent) & (maximum(self.place, 0) < self.size)


def room(view: tile.View, axis: int, thread: Thread) -> Room | Straddle | None:
    """From the box's origin on. None if all the box's elements are surely valid."""
    size = _size(view.buffer if axis or view.rows is None else view.rows, axis, thread)
    origin, known = _origin(view, axis, thread), constant_of(view.origins[axis])
    if axis in view.limited:
        size = maximum(minimum(thread[view.limits[view.limited.index(axis)]], size), 0)
    elif isinstance(size, int) and known is not None and 0 <= known <= size - view.extents[axis]:
        return None
    return Straddle(origin, lift(size)) if may_straddle(view, axis) else Room(where(origin < 0, 0, size - origin))


def listed_row(view: tile.View, step: Expr, thread: Thread) -> tuple[Expr, Expr]:
    """The place in the buffer of a listed box's row `step`, and whether that row is valid."""
    entries = room(view, 0, thread)
    listed = lift(True) if entries is None else entries.holds(step)
    row = _entry(view.rows, thread[view.origins[0]] + step, listed, thread)
    return row, listed & compare("below", row, thread.signature.buffers[view.buffer].sizes[0])


def _size(memory: Value, axis: int, thread: Thread) -> Expr | int:
    return shape_of(memory)[axis] if is_shared(memory) else thread.signature.buffers[memory].sizes[axis]


def _entry(rows: Value, place: Expr, listed: Expr, thread: Thread) -> Expr:
    """Any number, unless `listed`."""
    type_ = vector_type(1, integer(32))
    if is_shared(rows):  # A shared load has no mask.
        load = simt.SharedLoad((thread[rows] + where(listed, place, 0) * _ENTRY_BYTES).value, type_)
    else:
        offset = place.to(integer(64)) * _ENTRY_BYTES
        load = simt.Load(thread.signature.buffers[rows].pointer, offset.value, listed.value, type_)
    return element_at(Expr(load.result), 0)


def all_of(conditions: list[Expr]) -> Expr:
    return reduce(and_, conditions) if conditions else lift(True)


class BoxAccess:
    """A box as one thread reaches it. `threads` maps a thread's number to the index of its first element."""

    def __init__(self, view: tile.View, threads: LinearMap, thread: Thread) -> None:
        memory = thread.signature.buffers[view.buffer]
        self._view, self._threads, self._thread, self._memory = view, threads, thread, memory
        self._extents, self._strides = view.extents, memory.strides()
        unlisted = range(0 if view.rows is None else 1, len(view.extents))
        self._even = [axis for axis in unlisted if axis not in memory.uneven]
        self._uneven = [axis for axis in unlisted if axis in memory.uneven and view.extents[axis] > 1]
        self._rooms = {axis: each for axis in unlisted if (each := room(view, axis, thread)) is not None}
        self._starts: dict[int, tuple[list[Expr], Expr, dict[int, Room | Straddle]]] = {}
        self._rows: dict[int, tuple[Expr, Expr]] = {}
        self.pointer = memory.pointer
        self._origins = [_origin(view, axis, thread) for axis in range(len(view.origins))]
        unspanned = (axis for axis in unlisted if axis in memory.uneven and view.extents[axis] == 1)
        distances = [memory.along(axis, self._origins[axis]) for axis in unspanned]
        self.base = sum(distances, self._offset(self._origins) + memory.start())

    def _coordinates(self, index: int) -> list[int]:
        return [index // prod(self._extents[axis + 1 :]) % extent for axis, extent in enumerate(self._extents)]

    def _offset(self, coordinates: list[Expr]) -> Expr:
        terms = [coordinates[axis].to(integer(64)) * self._strides[axis] for axis in self._even]
        return sum(terms[1:], terms[0]) if terms else lift(0, integer(64))

    def _start(self, xor_bits: int) -> tuple[list[Expr], Expr, dict[int, Room | Straddle]]:
        """Of the thread's first element XOR `xor_bits`: its coordinates, its offset, and the room left from there."""
        if xor_bits not in self._starts:
            bases = [self._coordinates(basis) for basis in self._threads.bases]
            own = [
                evaluate(LinearMap.of(basis[axis] for basis in bases), self._thread.number) ^ flip
                for axis, flip in enumerate(self._coordinates(xor_bits))
            ]
            offset = self._offset(own)
            self._starts[xor_bits] = own, offset, {axis: each.moved(own[axis]) for axis, each in self._rooms.items()}
        return self._starts[xor_bits]

    def read_list(self, indices: Sequence[int]) -> None:
        """Looks up the listed rows of these elements now. An assembler would not move that ahead of a copy."""
        for index in indices if self._view.rows is not None else ():
            first, xor_bits = self._coordinates(index)[0], index & self._threads.support
            if first not in self._rows:
                step = self._start(xor_bits)[0][0] + self._coordinates(index ^ xor_bits)[0]
                self._rows[first] = listed_row(self._view, step, self._thread)

    def element(self, index: int) -> tuple[Expr, Expr]:
        """The byte offset in the buffer of what is element `index` in thread 0, and whether it is valid."""
        start, step, valid = self._locate(index)
        return start + self.base + step, valid

    def in_resource(self, index: int, wanted: Expr | None = None) -> Expr:
        """For a compact box, the element's i32 offset from `base`. It is negative unless valid and `wanted`."""
        start, step, valid = self._locate(index)
        valid = valid if wanted is None else valid & wanted
        # With the step added last, a thread keeps one offset in a register, and not one for each access.
        return where(valid, start.to(integer(32)), _OUT_OF_RANGE) + lift(step).to(integer(32))

    def valid_bytes(self) -> Expr | None:
        """For a compact box, an offset from `base` that just the rows past its edge reach, if there is one.

        A resource of that size checks the first axis, so a loop along it keeps each thread's offsets as they are.
        """
        rows, (height, *extents), (pitch, *strides) = self._rooms.get(0), self._extents, self._strides
        spans = [(extent - 1) * stride for extent, stride in zip(extents, strides, strict=True) if extent > 1]
        if not isinstance(rows, Room) or height == 1 or not isinstance(pitch, int):
            return None
        nested = all(isinstance(each, int) and each >= 0 for each in spans) and sum(spans) < pitch
        # A clamp would become v_med3_i32, and take this off the scalar unit.
        return where(rows.left > 0, minimum(rows.left, height) * pitch, 0) if nested else None

    def in_sized_resource(self, index: int) -> tuple[Expr, int]:
        """As `in_resource`, for one of `valid_bytes`: the thread's own part of the offset, and the constant part."""
        start, step, valid = self._locate(index, first_checked=1)
        assert isinstance(step, int)
        return where(valid, start.to(integer(32)), _OUT_OF_RANGE), step

    def _locate(self, index: int, first_checked: int = 0) -> tuple[Expr, Expr | int, Expr]:
        """The thread's own offset in the box, a step from there that all threads share, and the validity."""
        xor_bits = index & self._threads.support  # Other bits add where they would XOR, and so become immediates.
        own, start, rooms = self._start(xor_bits)
        steps = self._coordinates(index ^ xor_bits)
        conditions = [each.holds(steps[axis]) for axis, each in rooms.items() if axis >= first_checked]
        if self._view.rows is not None:
            self.read_list([index])
            row, valid = self._rows[self._coordinates(index)[0]]
            start, conditions = start + self._memory.along(0, row), [*conditions, valid]
        for axis in self._uneven:
            start += self._memory.along(axis, self._origins[axis] + own[axis] + steps[axis])
        return start, sum(self._strides[axis] * steps[axis] for axis in self._even if steps[axis]), all_of(conditions)
