"""Tensor maps, and the boxes that TMA reads through them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trilith._emulator.footprints import CHUNK, check_range
from trilith._emulator.hazards import HazardError
from trilith._emulator.values import Array


@dataclass(frozen=True, eq=False)
class TensorMap:
    """The fields of `plan.encode_tensor_map`. Dimensions run innermost first, and `strides` leaves that one out."""

    buffer: Array
    element_bytes: int
    sizes: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    swizzle: int

    def check(self, name: str) -> None:
        """The rules of cuTensorMapEncodeTiled on run-time values."""
        if any(stride % CHUNK for stride in self.strides):
            raise ValueError(f"{name}: found strides {tuple(self.strides)}, expected multiples of {CHUNK}")
        if not all(0 <= stride < 2**40 for stride in self.strides):
            raise ValueError(f"{name}: found strides {tuple(self.strides)}, expected 0 to 2^40 - 1")
        if not all(1 <= size <= 2**32 for size in self.sizes):
            raise ValueError(f"{name}: found sizes {tuple(self.sizes)}, expected 1 to 2^32")
        row = self.box[0] * self.element_bytes
        if row % CHUNK or self.swizzle not in (0, row):
            expected = self.swizzle or f"a multiple of {CHUNK}"
            raise ValueError(f"{name}: found a box row of {row} bytes, expected {expected}")

    def read(self, origin: Sequence[int]) -> tuple[Array, int]:
        """The box as rows of 16 bytes, before any swizzle, and how many bytes of it came from memory."""
        if len(origin) != len(self.box):
            raise HazardError("undefined", f"has {len(origin)} coordinates for a map of rank {len(self.box)}")
        if origin[0] * self.element_bytes % CHUNK:
            raise HazardError("misaligned", f"needs a box that starts on {CHUNK} bytes, found coordinate {origin[0]}")
        box = np.zeros(self.box[::-1], f"u{self.element_bytes}")
        strides, inside = (self.element_bytes, *self.strides), self._inside(origin)
        loaded = math.prod(map(len, inside)) * self.element_bytes
        if loaded:
            # No stride is negative, so two corners bound the elements that are read. Addresses wrap at 64 bits.
            first, last = (
                sum(span[end] * stride for span, stride in zip(inside, strides, strict=True)) % 2**64 for end in (0, -1)
            )
            check_range(np.array([first, last]), self.element_bytes, len(self.buffer), "the tensor map's buffer")
            slices = [slice(span.start - start, span.stop - start) for span, start in zip(inside, origin, strict=True)]
            part = box[tuple(reversed(slices))]
            part[...] = np.ndarray(part.shape, box.dtype, self.buffer, first, strides[::-1])
        return box.view(np.uint8).reshape(-1, CHUNK), loaded

    def places(self, origin: Sequence[int]) -> Array:
        """The offset of each byte that `read` takes from memory."""
        places = np.arange(self.element_bytes, dtype=np.uint64)
        for span, stride in zip(self._inside(origin), (self.element_bytes, *self.strides), strict=True):
            places = np.add.outer(np.array([each * stride % 2**64 for each in span], np.uint64), places).ravel()
        return places.astype(np.int64)

    def _inside(self, origin: Sequence[int]) -> list[range]:
        return [
            range(max(start, 0), min(start + extent, size))
            for start, extent, size in zip(origin, self.box, self.sizes, strict=True)
        ]
