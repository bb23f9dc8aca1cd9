"""Recognises a row-wise kernel: one whose work can be done box by box, for boxes other than its own.

Its workgroups must tile one buffer with one box, the *pivot*. Along an *elastic* axis of the pivot the elements never
meet, and the kernel never asks where they are, so any origin and extent will do. Along any other axis, such as one that
it sums over, a box must be one of the kernel's own. An axis of extent 1 can be elastic along with the one before it:
a kernel that takes some tokens of one head then takes several heads, as more rows of the same tiles.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from trilith.dialect import tile
from trilith.dialect.definition import Op, Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, walk
from trilith.dialect.tile.types import BoxType, contents, is_tile
from trilith.passes.rewriting import LOOP_BOUNDS, blocks_of, is_control_flow, is_loop, terminator
from trilith.passes.tile.fuse.indices import Indices, Interval, digits_of
from trilith.passes.tile.fuse.launches import Launched, box_of
from trilith.passes.tile.fuse.polynomials import ONE, ZERO, Polynomial
from trilith.passes.tile.fuse.sizes import LINEAR

_ALLOWED = (
    *(tile.ProgramId, tile.Size, tile.Unsigned, tile.Uniform, tile.Merge, tile.View, tile.Load, tile.Store),
    *(tile.Splat, tile.Broadcast, tile.Coalesce, tile.Convert, tile.Stripe, tile.Transpose, tile.Reshape),
    *(tile.Iota, tile.Reduce, tile.Scan, tile.Pick, tile.Concat, tile.Slice, tile.Fold, tile.Bound, tile.Barrier),
)

Dimension: TypeAlias = tuple[Value, int]  # an axis of a tile or of a box


def may_be_rowwise(kernel: tile.Kernel) -> bool:
    """A quick test, which looks only at the kinds of its ops."""
    return not kernel.producer_registers and _holds_only_allowed(kernel)


def _holds_only_allowed(holder: ir.OpView) -> bool:
    for op in (op for block in blocks_of(holder) for op in block.operations):
        is_allowed = isinstance(op, _ALLOWED) or (not isinstance(op, Op) and _holds_only_allowed(op))
        if not is_allowed or (isinstance(op, tile.View) and op.rows is not None):
            return False
    return True


@dataclass(frozen=True)
class Axis:
    """Of the pivot."""

    size: Polynomial
    extent: int
    numbers: list[Value]  # in the kernel, those that say which box along this axis a workgroup has
    elastic: set[Dimension]  # all that run along it, if it is elastic


@dataclass(frozen=True)
class Rowwise:
    launched: Launched
    pivot: tile.Load | tile.Store
    axes: list[Axis]
    constants: dict[Value, int]  # numbers that come from the workgroup's, yet are the same in all


def as_rowwise(launched: Launched, pivot: tile.Load | tile.Store) -> Rowwise | None:
    indices, view = launched.indices, tile.view_of(box_of(pivot))
    sizes, coverage = indices.shape(view.buffer), indices.coverage(pivot, view)
    is_plain = pivot.operation.block == launched.kernel.block and not view.limited
    if not (is_plain and coverage and coverage.repeats == 1 and coverage.intervals == [(ZERO, s) for s in sizes]):
        return None
    places = [indices.of(origin).split(extent)[0] for origin, extent in zip(view.origins, view.extents, strict=True)]
    if (found := _numbers(launched.kernel, indices, places)) is None:
        return None
    numbers, users = found
    dimensions, axes = _Dimensions(launched.kernel), list[Axis]()
    for axis, (size, extent, place) in enumerate(zip(sizes, view.extents, places, strict=True)):
        follows = axes and extent == 1 and place != 0
        along = _following(axes[-1].elastic) if follows else dimensions.along((view.result, axis))
        elastic = along and _is_elastic(launched, users, along, Interval(place * extent, size))
        boxes = prod((digit.count for digit in digits_of(place)), start=ONE)
        if not elastic and boxes != indices.sizes.ceiling(size, extent):
            return None  # A workgroup whose pivot lies past the end may still have work, and no site stands for it.
        own = [number for number, value in numbers.items() if value == place and place != 0]
        axes.append(Axis(size, extent, own, along if elastic else set()))
    constants = {number: value.constant for number, value in numbers.items() if value.constant is not None}
    return Rowwise(launched, pivot, axes, constants)


def _following(elastic: set[Dimension]) -> set[Dimension]:
    """The same axes of the tiles, and the next one of each box. Empty unless that adds to the rows of every box."""
    tiles = {(value, axis) for value, axis in elastic if is_tile(value)}
    boxes = {(value, axis + 1) for value, axis in elastic - tiles}
    are_rows = all(axis < contents(box.type).rank - 1 and _extent((box, axis)) == 1 for box, axis in boxes)
    return tiles | boxes if are_rows else set()


def _is_number(value: Value) -> bool:
    return str(value.type) == "i32"


def _numbers(
    kernel: tile.Kernel, indices: Indices, places: Sequence[Polynomial]
) -> tuple[dict[Value, Polynomial], list[ir.OpView]] | None:
    """The numbers that are a box's place or a constant, and the ops that are needed once those are given.

    None if the kernel needs its workgroup's number for anything else.
    """
    numbers: dict[Value, Polynomial] = {}
    needed: set[Value] = set()
    users: list[ir.OpView] = []
    for op in reversed(list(walk(kernel))):
        if len(op.results) == 1 and not is_control_flow(op):
            if (result := op.results[0]) not in needed:
                continue
            if _is_number(result) and ((value := indices.of(result)) in places or value.constant is not None):
                numbers[result] = value
                continue
            if isinstance(op, tile.ProgramId):
                return None
        users.append(op)
        needed.update(op.operands)
    return numbers, users


def _is_elastic(launched: Launched, users: Iterable[ir.OpView], along: set[Dimension], own: Interval) -> bool:
    """`own` has the pivot's origin along the axis, and its buffer's size."""
    indices, digits = launched.indices, digits_of(own.start)
    updated: dict[Value, Hashable] = {}

    def moves(number: Value) -> bool:
        return _is_number(number) and not digits.isdisjoint(indices.of(number).symbols)

    for op in users:
        if not isinstance(op, tile.View):
            if name_of(op) not in LINEAR and any(map(moves, op.operands)):
                return False
            continue
        axes = [axis for axis in range(len(op.extents)) if (op.result, axis) in along]
        others = [origin for axis, origin in enumerate(op.origins) if axis not in axes]
        shifts = [indices.of(op.origins[axis]) - own.start for axis in axes]
        if any(map(moves, (*others, *op.limits))) or any(digits & each.symbols for each in shifts):
            return False
        if (memory := launched.allocation(op.buffer)) in launched.writes:  # Each element must keep to its own memory.
            is_own = shifts == [0] and indices.shape(op.buffer)[axes[0]] == own.stop
            if not is_own or updated.setdefault(memory, (op.buffer, axes[0])) != (op.buffer, axes[0]):
                return False
    return True


class _Dimensions:
    """Which axes of a kernel's tiles and boxes run along each other, element by element. Those of extent 1 do not."""

    def __init__(self, kernel: tile.Kernel) -> None:
        self._groups: dict[Dimension, set[Dimension]] = {}
        self._mixed: set[Dimension] = set()  # whose elements meet, or are counted
        for op in walk(kernel):
            self._visit(op)

    def along(self, dimension: Dimension) -> set[Dimension]:
        """All that run along it, or none if anything mixes their elements."""
        group = self._groups.get(dimension, set())
        return group if group.isdisjoint(self._mixed) and len({value for value, _ in group}) == len(group) else set()

    def _visit(self, op: ir.OpView) -> None:
        values = [each for each in (*op.results, *op.operands) if is_tile(each) or isinstance(each.type, BoxType)]
        match op:
            case tile.Load() | tile.Store() | tile.Reshape() if len(values) == 2:
                first, second = map(_wide, values)
                if list(map(_extent, first)) == list(map(_extent, second)):
                    self._join(zip(first, second, strict=True))
                else:
                    self._mixed.update(first, second)
            case tile.Transpose():
                self._join(((op.source, axis), (op.result, 1 - axis)) for axis in (0, 1))
            case tile.Iota() | tile.Reduce() | tile.Scan() | tile.Pick() | tile.Concat():
                self._mixed.update((each, op.axis) for each in values)
                self._join_all(values)
            case tile.Slice() | tile.Fold():
                cut = [axis for axis in (0, 1) if _extent((op.source, axis)) != _extent((op.result, axis))]
                self._mixed.update((each, axis) for each in values for axis in cut)
                self._join_all(values)
            case tile.Bound():
                self._mixed.add((op.source, 1))
            case _ if is_control_flow(op):
                for number, result in enumerate(op.results):
                    carried = [terminator(block).operands[number] for block in blocks_of(op)]
                    if is_loop(op):
                        carried += [op.operands[LOOP_BOUNDS + number], blocks_of(op)[0].arguments[1 + number]]
                    self._join_all([result, *carried] if is_tile(result) else [])
            case _ if name_of(op) != "scf.yield":
                self._join_all(values)

    def _join_all(self, tiles: Sequence[Value]) -> None:
        self._join(((tiles[0], axis), (other, axis)) for other in tiles[1:] for axis in (0, 1))

    def _join(self, pairs: Iterable[tuple[Dimension, Dimension]]) -> None:
        for pair in pairs:
            if _extent(pair[0]) == _extent(pair[1]) > 1:
                small, large = sorted((self._groups.setdefault(each, {each}) for each in pair), key=len)
                large |= small
                self._groups.update(dict.fromkeys(small, large))


def _extent(dimension: Dimension) -> int:
    return int(contents(dimension[0].type).shape[dimension[1]])


def _wide(value: Value) -> list[Dimension]:
    return [(value, axis) for axis, extent in enumerate(contents(value.type).shape) if extent > 1]
