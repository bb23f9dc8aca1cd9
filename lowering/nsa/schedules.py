"""Tile sizes, instructions and ring depths of the NSA kernels, from the target's row and the heads' shapes."""

from dataclasses import dataclass

from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import element_bytes
from trilith.dialect.targets import Target
from trilith.dialect.tile.builder import Multiplier
from trilith.lowering.host import Workgroup
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.products import (
    WARP_ROWS,
    is_half,
    least_extent,
    padded,
    rows_are_aligned,
    suits_warpgroups,
    warp_multiplier,
)

_TWO_WARPGROUPS = Workgroup(warps=8, producer_registers=40, persistent=True)


@dataclass(frozen=True)
class Schedule:
    workgroup: Workgroup
    multiply: Multiplier
    keys: int  # in one tile
    depth: int  # of the rings that the inner loop takes from
    key_width: int  # padded, as is the next
    value_width: int
    query_slots: int = 0  # of a ring in which the queries stay; 0 moves them to registers
    prefetch_addend: bool = False

    @property
    def rows(self) -> int:
        return self.workgroup.warps * WARP_ROWS


def _widths(target: Target, heads: Heads) -> tuple[int, int]:
    return padded(heads.key_width, target), padded(heads.value_width, target)


def _by_warps(target: Target, heads: Heads, warps: int, most_keys: int, most_depth: int) -> Schedule:
    """The largest tiles that shared memory holds. Tiles that pass through registers must fit those too."""
    widths, element = _widths(target, heads), heads.element
    direct = target.transport != "registers" and rows_are_aligned(element, heads.key_width, heads.value_width)
    depth = most_depth if direct and is_half(element) else 1
    room = target.shared_bytes // 2 if direct else min(target.shared_bytes // 2, 256 * warps * target.lanes)
    keys = most_keys
    while keys > least_extent(target) and keys * sum(widths) * element_bytes(element) * depth > room:
        keys //= 2
    multiply = warp_multiplier(target, element)
    return Schedule(Workgroup(warps), multiply, keys, depth, *widths, query_slots=0 if is_half(element) else 1)


def _most_warps(target: Target, heads: Heads) -> int:
    """f32 queries stay in shared memory, which bounds their number."""
    return 4 if is_half(heads.element) else 2 if max(_widths(target, heads)) <= 128 else 1


def for_sweep(target: Target, heads: Heads) -> Schedule:
    widths = _widths(target, heads)
    if not suits_warpgroups(target, heads.element, heads.key_width, heads.value_width):
        return _by_warps(target, heads, _most_warps(target, heads), most_keys=64, most_depth=2)
    if max(widths) > 128:
        return Schedule(_TWO_WARPGROUPS, Multiplier("wgmma"), 64, 2, *widths, query_slots=1)
    return Schedule(_TWO_WARPGROUPS, Multiplier("wgmma"), 128, 2, *widths, query_slots=2, prefetch_addend=True)


def for_ranking(target: Target, heads: Heads) -> Schedule:
    widths = _widths(target, heads)
    if not suits_warpgroups(target, heads.element, heads.key_width):
        warps = _most_warps(target, heads) // (2 if is_half(heads.element) and widths[0] > 128 else 1)
        return _by_warps(target, heads, warps, most_keys=64, most_depth=1)
    keys, depth = (128, 4) if widths[0] <= 128 else (64, 2)
    return Schedule(_TWO_WARPGROUPS, Multiplier("wgmma"), keys, depth, *widths)


def for_selection(target: Target, heads: Heads, block_size: int) -> Schedule:
    """A group's heads cannot fill a warpgroup's 64 rows, so each token gets a workgroup of its own, often one warp."""
    warps = min(next_power_of_two(-(-heads.group_size // WARP_ROWS)), _most_warps(target, heads))
    most_keys = min(padded(block_size, target), 64 if max(_widths(target, heads)) <= 128 else 32)
    return _by_warps(target, heads, warps, most_keys, most_depth=1)
