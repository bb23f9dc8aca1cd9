"""Buffers that are not contiguous, such as the slices of one projection.

A function's argument lists its *free* axes in `trilith.strided`. Their strides are known only at each call, and are
multiples of 16 bytes. Any other axis *follows* the next one, as in a contiguous tensor: its stride is that one's stride
times its size. With `trilith.unaligned`, the strides are any numbers, and the first element lies anywhere.

Below the composite stage such a buffer has MLIR's strided layout, whose offset is dynamic if the buffer is unaligned.
It counts the elements from an aligned address.
"""

from collections.abc import Iterator, Sequence
from math import prod

from trilith.dialect.definition import Ints, Value, require
from trilith.dialect.function import argument_attributes, mark_argument
from trilith.dialect.mlir import ir

STRIDED, UNALIGNED = "trilith.strided", "trilith.unaligned"

_DYNAMIC = ir.ShapedType.get_dynamic_stride_or_offset()


def mark_strided(argument: Value, free: Ints, aligned: bool) -> None:
    mark_argument(argument, STRIDED, ir.DenseI64ArrayAttr.get(list(free)))
    if not aligned:
        mark_argument(argument, UNALIGNED, ir.UnitAttr.get())


def free_axes(argument: Value) -> Ints:
    stated = argument_attributes(argument).get(STRIDED, ir.DenseI64ArrayAttr.get([]))
    axes = tuple(stated) if isinstance(stated, ir.DenseI64ArrayAttr) else (-1,)
    ascend = list(axes) == sorted(set(axes) & set(range(argument.type.rank)))
    require(ascend, f"needs ascending axes of {argument.type} in '{STRIDED}', found {stated}")
    return axes


def argument_type(argument: Value) -> ir.Type:
    """The memref for a function's argument."""
    shape, element = argument.type.shape, argument.type.element_type
    free, aligned = free_axes(argument), UNALIGNED not in argument_attributes(argument)
    require(free or aligned, f"needs '{STRIDED}' beside '{UNALIGNED}'")
    require(not aligned or len(shape) - 1 not in free, f"needs '{UNALIGNED}' where the last axis has a stride")
    if not free:
        return ir.MemRefType.get(shape, element)
    strides = [_DYNAMIC if axis <= free[-1] else _product(shape[axis + 1 :]) for axis in range(len(shape))]
    return ir.MemRefType.get(shape, element, ir.StridedLayoutAttr.get(0 if aligned else _DYNAMIC, strides))


def is_strided(memref: ir.Type) -> bool:
    return isinstance(memref.layout, ir.StridedLayoutAttr)


def is_aligned(memref: ir.Type) -> bool:
    return not is_strided(memref) or memref.layout.offset == 0


def static_strides(memref: ir.Type) -> list[int | None]:
    """In elements, with None for those that are dynamic."""
    strides, _ = memref.get_strides_and_offset()
    return [None if stride == _DYNAMIC else stride for stride in strides]


def grouped(groups: Sequence[int]) -> Iterator[range]:
    """The axes in consecutive groups of these lengths."""
    axis = 0
    for length in groups:
        yield range(axis, axis := axis + length)


def merged_type(memref: ir.Type, groups: Sequence[int]) -> ir.Type:
    """With one axis for each group, which has the stride of the group's last."""
    covers = sum(groups) == memref.rank and min(groups, default=0) >= is_strided(memref)
    require(covers, f"needs groups that cover the axes of {memref}, found {list(groups)}")
    shape = [_product([memref.shape[axis] for axis in axes]) for axes in grouped(groups)]
    if not is_strided(memref):
        return ir.MemRefType.get(shape, memref.element_type)
    strides = [memref.layout.strides[axes[-1]] for axes in grouped(groups)]
    return ir.MemRefType.get(shape, memref.element_type, ir.StridedLayoutAttr.get(memref.layout.offset, strides))


def _product(sizes: Sequence[int]) -> int:
    return _DYNAMIC if _DYNAMIC in sizes else prod(sizes)
