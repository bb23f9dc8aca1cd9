"""Where a buffer's elements lie, as a thread sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from trilith.dialect.definition import Value
from trilith.dialect.scalars import integer
from trilith.dialect.strides import grouped
from trilith.language.arithmetic import Expr, maximum


class Geometry(NamedTuple):
    """In elements."""

    sizes: list[Expr | int]
    strides: list[Expr | int] | None  # None for a contiguous buffer
    offset: Expr | None  # of the first element, if that may not be the one at the pointer


def _wide(number: Expr | int) -> Expr | int:
    return number if isinstance(number, int) else number.to(integer(64))


@dataclass(frozen=True)
class Memory:
    """Its methods count bytes, as i64 where they are not constant."""

    pointer: Value
    element_bytes: int
    sizes: list[Expr | int]
    element_strides: list[Expr | int] | None
    element_offset: Expr | None
    uneven: Mapping[int, list[tuple[Expr | int, Expr | int]]] = field(default_factory=dict)  # sizes and strides

    def start(self) -> Expr | int:
        return 0 if self.element_offset is None else _wide(self.element_offset) * self.element_bytes

    def strides(self) -> list[Expr | int]:
        if self.element_strides is not None:
            return [_wide(stride) * self.element_bytes for stride in self.element_strides]
        strides: list[Expr | int] = [self.element_bytes]
        for size in reversed(self.sizes[1:]):
            strides.insert(0, strides[0] * _wide(size))
        return strides

    def along(self, axis: int, place: Expr) -> Expr:
        """How far a place on an axis lies from the first. For a place outside the buffer it is any number."""
        if axis not in self.uneven:
            return place.to(integer(64)) * self.strides()[axis]
        (_, outermost), *inner = self.uneven[axis]
        distance: Expr | int = 0
        for size, stride in reversed(inner):
            divisor = max(size, 1) if isinstance(size, int) else maximum(size, 1)
            distance, place = (place % divisor).to(integer(64)) * _wide(stride) + distance, place // divisor
        return (place.to(integer(64)) * _wide(outermost) + distance) * self.element_bytes

    def merged(self, groups: Sequence[int]) -> "Memory":
        assert self.element_strides is not None  # as `tile.merge` demands
        parts = [[(self.sizes[axis], self.element_strides[axis]) for axis in axes] for axes in grouped(groups)]
        sizes, strides = [prod(size for size, _ in each) for each in parts], [each[-1][1] for each in parts]
        uneven = {axis: each for axis, each in enumerate(parts) if len(each) > 1}
        return replace(self, sizes=sizes, element_strides=strides, uneven=uneven)
