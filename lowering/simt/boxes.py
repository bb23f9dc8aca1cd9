"""Addresses and bounds of the elements of a box."""

from functools import reduce
from math import prod
from operator import and_

from trilith.dialect import tile
from trilith.dialect.arithmetic import Expr, lift, maximum, minimum, where
from trilith.dialect.layout import LinearMap
from trilith.dialect.scalars import integer
from trilith.dialect.structure import constant_of
from trilith.lowering.simt.thread import Thread, evaluate


def room(view: tile.View, axis: int, thread: Thread) -> Expr | None:
    """How many elements from the box's origin on are valid, which may be negative. None if all surely are."""
    size = thread.signature.buffers[view.buffer].sizes[axis]
    origin, known = thread[view.origins[axis]], constant_of(view.origins[axis])
    if axis in view.limited:
        size = maximum(minimum(thread[view.limits[view.limited.index(axis)]], size), 0)
    elif isinstance(size, int) and known is not None and 0 <= known <= size - view.extents[axis]:
        return None
    return where(origin < 0, 0, size - origin)


def all_of(conditions: list[Expr]) -> Expr:
    return reduce(and_, conditions) if conditions else lift(True)


class BoxAccess:
    """A box as one thread reaches it. `threads` maps a thread's number to the index of its first element."""

    def __init__(self, view: tile.View, threads: LinearMap, thread: Thread) -> None:
        memory = thread.signature.buffers[view.buffer]
        self._extents, self._strides, self._threads = view.extents, memory.strides(), threads
        self._rooms = [room(view, axis, thread) for axis in range(len(view.extents))]
        self._number = thread.number
        self._starts: dict[int, tuple[Expr, list[Expr | None]]] = {}
        self.pointer = memory.pointer
        self.base = self._offset([thread[origin] for origin in view.origins])

    def _coordinates(self, index: int) -> list[int]:
        return [index // prod(self._extents[axis + 1 :]) % extent for axis, extent in enumerate(self._extents)]

    def _offset(self, coordinates: list[Expr]) -> Expr:
        terms = [each.to(integer(64)) * stride for each, stride in zip(coordinates, self._strides, strict=True)]
        return sum(terms[1:], terms[0])

    def _start(self, twist: int) -> tuple[Expr, list[Expr | None]]:
        """The offset of the thread's first element XOR `twist`, and the room that is left from there."""
        if twist not in self._starts:
            bases = [self._coordinates(basis) for basis in self._threads.bases]
            own = [
                evaluate(LinearMap.of(basis[axis] for basis in bases), self._number) ^ flip
                for axis, flip in enumerate(self._coordinates(twist))
            ]
            rooms = [None if left is None else left - used for left, used in zip(self._rooms, own, strict=True)]
            self._starts[twist] = self._offset(own), rooms
        return self._starts[twist]

    def element(self, index: int, base: Expr | int) -> tuple[Expr, Expr]:
        """`base` plus the byte offset in the box of what is element `index` in thread 0, and whether it is valid."""
        twist = index & self._threads.support  # Other bits add where they would XOR, and so become immediates.
        start, rooms = self._start(twist)
        steps = self._coordinates(index ^ twist)
        distance = sum(stride * step for step, stride in zip(steps, self._strides, strict=True))
        valid = all_of([left > step for left, step in zip(rooms, steps, strict=True) if left is not None])
        return start + base + distance, valid
