"""Tile sizes of the decoding kernels, and how far each branch is split."""

from dataclasses import dataclass, replace

from trilith.dialect.instructions import INSTRUCTIONS
from trilith.dialect.scalars import element_bytes, element_info
from trilith.dialect.targets import Target
from trilith.language.tiles import Multiplier
from trilith.lowering.choices import because, tunable
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.schedules import is_overcrowded, padded_widths, planned_widths
from trilith.lowering.products import WARP_ROWS, least_extent, warp_multiplier


@dataclass(frozen=True)
class Tuning:
    """Upper bounds, which `fit` lowers for wide heads. Those that shape a tile are powers of two."""

    warps: int = 4
    keys: int = 64  # in one tile
    tile_bytes: int = 32 * 1024  # of keys and values
    depth: int = 2  # of their rings
    listed_tiles: int = 8  # whose rows are looked up at once
    scanning_workgroups: int = 2  # for each multiprocessor, in the compressed branch
    selecting_workgroups: int = 3  # likewise, in the selection branch and the window together
    last_tiles: int = 3  # of a scanning workgroup, beside which the window may start
    splits: int = 16  # of one branch
    ranked_tiles: int = 2  # of logits at a time, each of 4 blocks a thread
    merged_columns: int = 16  # by one warp, if there are many splits


TUNING = Tuning()
FEW_SPLITS = 4  # Up to this many, a merge adds in one order. A batch-invariant branch takes this many.


@dataclass(frozen=True)
class Schedule:
    tuning: Tuning
    multiply: Multiplier
    key_width: int  # padded, as is the next
    value_width: int
    lanes: int


@tunable
def fit(target: Target, heads: Heads) -> Schedule:
    return untuned(target, heads)


def untuned(target: Target, heads: Heads) -> Schedule:
    """Tuning may give packed and plain calls different tiles, and so different bits. No override reaches this one."""
    tuning, columns = TUNING, INSTRUCTIONS[target.warp_mma].n
    key_width, value_width = padded_widths(target, heads)
    keys, row_bytes = tuning.keys, (key_width + value_width) * element_bytes(heads.element)
    while keys > least_extent(target) and keys * row_bytes > tuning.tile_bytes:
        keys //= 2
    because("A group's heads fill only one warp's rows, so the warps share the columns of each product.")
    warps = min(tuning.warps, keys // columns)
    value_width = max(value_width, columns * warps)
    key_bytes, value_bytes = (width * element_bytes(heads.element) for width in planned_widths(target, heads))
    slot_bytes = keys * (key_bytes + value_bytes)
    # Beside its rings, a workgroup holds its queries, a tile of scores and its list of rows.
    other_bytes = WARP_ROWS * key_bytes + (WARP_ROWS + tuning.listed_tiles) * keys * 4
    because("A second workgroup hides more than a deeper ring does, so each takes half of shared memory at most.")
    deepest = 1 if target.transport == "registers" else (target.shared_bytes // 2 - other_bytes) // slot_bytes
    depth = max(min(tuning.depth, deepest), 1)
    room = max(target.shared_bytes // (depth * slot_bytes + other_bytes), 1)
    if not element_info(heads.element).native_mma:  # Products of f32 need every register that a thread can have.
        room, tuning = min(room, 2), replace(tuning, listed_tiles=tuning.listed_tiles // 2)
    scanning, selecting = min(tuning.scanning_workgroups, room), min(tuning.selecting_workgroups, room)
    tuning = replace(tuning, keys=keys, warps=warps, depth=0 if is_overcrowded(target, heads) else depth)
    tuning = replace(tuning, scanning_workgroups=scanning, selecting_workgroups=selecting)
    multiply = replace(warp_multiplier(target, heads.element), column_warps=warps)
    return Schedule(tuning, multiply, key_width, value_width, target.lanes)
