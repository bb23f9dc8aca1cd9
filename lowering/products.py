"""What every schedule needs to know about a target's matrix products."""

from trilith.dialect.instructions import INSTRUCTIONS
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, element_info
from trilith.dialect.targets import Target
from trilith.language.tiles import Multiplier

WARP_ROWS = 16  # of every target's `warp_mma`


def warp_multiplier(target: Target, element: ir.Type) -> Multiplier:
    """Tensor cores that take only f16 are slower at f32 than scalar arithmetic is."""
    return Multiplier(target.warp_mma if element_info(element).native_mma else "mma_f32" if target.f32_mma else "fma")


def wide_multiplier(target: Target, element: ir.Type) -> Multiplier:
    """For warps that have `2 * WARP_ROWS` rows or more, and products of at least as many columns."""
    if target.wide_mma and element_info(element).native_mma:
        return Multiplier(target.wide_mma)
    return warp_multiplier(target, element)


def least_extent(target: Target) -> int:
    """The shortest axis that can be any of a product's m, n and k."""
    return max(WARP_ROWS, INSTRUCTIONS[target.warp_mma].k)


def padded(extent: int, target: Target) -> int:
    return max(next_power_of_two(extent), least_extent(target))


def rows_are_aligned(element: ir.Type, *widths: int) -> bool:
    """Whether rows of these widths can be copied asynchronously."""
    return all(width > 0 and width * element_bytes(element) % VECTOR_BYTES == 0 for width in widths)


def suits_warpgroups(target: Target, element: ir.Type, *widths: int) -> bool:
    return target.warpgroup_mma is not None and element_info(element).native_mma and rows_are_aligned(element, *widths)
