"""Boxes as TMA sees them.

TMA clips a box at the edge of its tensor, but a packed sequence ends short of that. So an axis with a limit becomes
three dimensions, as in Triton's ragged descriptors. With S the axis's stride, for a copy that is to keep `valid` rows:

    size      stride      coordinate
    2^30      S           2^30 - valid        the edge of this one does the clipping
    2^31      S           origin + valid      moves the box to where it belongs, but for 2^30 S
    2^31      2^34 - S    2^30                takes that away, since addresses wrap at 2^64

Moving the map's base address instead would save a dimension, but the GPU faults when that address is not mapped.

A batch with gaps between its sequences would need a sixth dimension. It is *folded* into the second of these three,
which then has a stride of 16 bytes and so reaches any row of any sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trilith.dialect import plan
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, lift, maximum, where
from trilith.lowering.host import runtime_assert
from trilith.lowering.simt.memory import Geometry, Memory

_EDGE = 2**30
_ANY_COORDINATE = 2**31 - 2**16
_FOLDED_STRIDE = 16


@dataclass(frozen=True)
class TensorMap:
    argument: int
    box: tuple[int, ...]  # outermost axis first; the last extent is one panel of the swizzled tile
    limited: int | None
    element_bytes: int
    swizzled: bool
    folded: bool

    def encoding(self, buffer: Geometry) -> dict[str, Any]:
        """The fields of the `plan.encode_tensor_map` for a buffer."""
        lengths = [size if isinstance(size, int) else maximum(size, 1) for size in buffer.sizes]
        strides: list[Expr | int] = [self.element_bytes]
        for length in reversed(lengths[1:]):
            strides.insert(0, strides[0] * length)
        if buffer.strides is not None:
            strides = [stride * self.element_bytes for stride in buffer.strides]
        dimensions = list(zip(lengths, strides, self.box, strict=True))
        if self.limited is not None:
            _, stride, extent = dimensions[self.limited]
            dimensions[self.limited] = _EDGE, stride, extent
            moving = _ANY_COORDINATE, _FOLDED_STRIDE if self.folded else stride, 1
            dimensions[: self.folded] = (_ANY_COORDINATE, 2**64 // _EDGE - stride, 1), moving
        dimensions.reverse()
        index = ir.IndexType.get()
        if self.folded:
            furthest = lift((lengths[0] - 1) * strides[0] + lengths[1] * strides[1], index)
            message = "a batch with gaps between its sequences must lie within 31 GiB"
            runtime_assert(furthest < _ANY_COORDINATE * _FOLDED_STRIDE, message)
        return {
            "sizes": [lift(length, index).value for length, _, _ in dimensions],
            "strides": [lift(stride, index).value for _, stride, _ in dimensions[1:]],
            "box": tuple(extent for _, _, extent in dimensions),
            "swizzle": self.box[-1] * self.element_bytes if self.swizzled else 0,
            "result": plan.TensorMapType.get(),
        }

    def coordinates(
        self, origins: Sequence[Expr], inside: Expr, valid: Expr | None = None, memory: Memory | None = None
    ) -> list[Expr]:
        """Innermost first. Unless `inside`, the box is put wholly out of range, so that it reads as zeros."""
        coordinates = list(origins)
        if self.limited is None or valid is None:
            coordinates[0] = where(inside, origins[0], -self.box[0])
        else:
            valid = where(inside, valid, 0)
            coordinates[self.limited] = _EDGE - valid
            edge, moved = lift(_EDGE), origins[self.limited] + valid
            if self.folded and memory is not None:
                moved = ((memory.along(0, origins[0]) + memory.along(1, moved)) // _FOLDED_STRIDE).to(integer(32))
            coordinates[: self.folded] = edge, moved
        return coordinates[::-1]
