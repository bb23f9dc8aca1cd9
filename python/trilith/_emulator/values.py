"""How registers are held.

A value is an array whose last axis runs over threads, or has length one if they are known to agree. A vector has one
more axis before it. NumPy has no bf16, so that type is held as its bits, and is the only use of uint16. A pointer is
the number of the kernel argument. Arrays are never changed in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

BF16 = np.dtype(np.uint16)
DTYPES: dict[str, np.dtype[Any]] = {
    "i1": np.dtype(np.bool_),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "bf16": BF16,
    "f32": np.dtype(np.float32),
    "!llvm.ptr": np.dtype(np.int64),
    "!llvm.ptr<1>": np.dtype(np.int64),
}


@dataclass(frozen=True)
class Type:
    element: str
    shape: tuple[int, ...]  # empty for a scalar

    @cached_property
    def spelling(self) -> str:
        return "*".join([self.element, *map(str, self.shape)])

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.element]

    @property
    def count(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize


UNMARKED, FENCED = 0, -1


@dataclass(frozen=True)
class Marked:
    """Registers on their way into or out of a wgmma.

    Each element's mark is UNMARKED, FENCED, or the time at which the wgmma that is still writing it was issued.
    """

    data: Array
    marks: Array


def as_marked(value: Array | Marked) -> Marked:
    return value if isinstance(value, Marked) else Marked(value, np.full((*value.shape[:-1], 1), UNMARKED))


def matrix_product(left: Array, right: Array) -> Array:
    """As on the chips, a row's result is the same wherever the row stands. With BLAS in float32 it would not be."""
    product: Array = left.astype(np.float64) @ right.astype(np.float64)
    return product.astype(np.float32)


def widen(value: Array) -> Array:
    """Any float as an f32."""
    if value.dtype == BF16:
        return np.left_shift(value, 16, dtype=np.uint32).view(np.float32)
    return value.astype(np.float32, copy=False)


def round_to(value: Array, dtype: np.dtype[Any]) -> Array:
    """To the nearest float of `dtype`, with ties to even."""
    if dtype != BF16:
        return value.astype(dtype, copy=False)
    bits = value.astype(np.float32, copy=False).view(np.uint32)
    rounded: Array = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(BF16)
    rounded[np.isnan(value)] = 0x7FFF
    return rounded


def spread(value: Array, threads: int) -> Array:
    """With an entry for each thread."""
    return value if value.shape[-1] == threads else value.repeat(threads, axis=-1)


def some(flags: Array) -> bool:
    """On a warp's worth of data this is several times quicker than `any`, and `every` than `all`."""
    return bool(np.count_nonzero(flags))


def every(flags: Array) -> bool:
    return bool(np.count_nonzero(flags) == flags.size)


def agreed(value: Array) -> int | None:
    """The integer that every thread holds; None if they differ."""
    return int(value[0]) if len(value) == 1 or every(value == value[0]) else None


def compact(value: Array) -> Array:
    """An integer with one entry, if all threads agree on it."""
    return value if agreed(value) is None else value[:1]


def to_bytes(value: Array, threads: int) -> Array:
    """A row of bytes for each thread."""
    return np.ascontiguousarray(spread(value, threads).T).reshape(threads, -1).view(np.uint8)


def from_bytes(rows: Array, type_: Type) -> Array:
    elements = rows.view(type_.dtype).T
    return elements if type_.shape else elements[0]


def take(value: Array | Marked, positions: Array) -> Any:
    """What some of the threads hold."""
    if isinstance(value, Marked):
        return Marked(take(value.data, positions), take(value.marks, positions))
    return value if value.shape[-1] == 1 else value.take(positions, axis=-1)


def merge(parts: Sequence[Any], positions: Sequence[Array]) -> Any:
    """The inverse of `take`, for positions that between them name each thread once."""
    if any(isinstance(part, Marked) for part in parts):
        marked = [as_marked(part) for part in parts]
        data, marks = [part.data for part in marked], [part.marks for part in marked]
        return Marked(merge(data, positions), merge(marks, positions))
    whole = np.empty((*parts[0].shape[:-1], sum(map(len, positions))), parts[0].dtype)
    for part, own in zip(parts, positions, strict=True):
        whole[..., own] = part
    return whole
