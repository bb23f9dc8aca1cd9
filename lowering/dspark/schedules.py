"""Tile sizes, instructions and ring depths of the DSpark kernels."""

from dataclasses import dataclass

from trilith.dialect.mlir import ir
from trilith.dialect.targets import Target
from trilith.dialect.tile.builder import Multiplier
from trilith.lowering.host import Workgroup
from trilith.lowering.products import WARP_ROWS, is_half, padded, rows_are_aligned, suits_warpgroups, warp_multiplier


@dataclass(frozen=True)
class Schedule:
    workgroup: Workgroup
    multiply: Multiplier
    columns: int  # of the vocabulary, in one tile
    chunk: int  # of the rank, in one product
    depth: int
    embeddings_in_shared: bool = False

    @property
    def rows(self) -> int:
        return self.workgroup.warps * WARP_ROWS


def for_markov(target: Target, element: ir.Type, rank: int, vocabulary: int) -> Schedule:
    whole = padded(rank, target)
    if suits_warpgroups(target, element, rank, vocabulary):
        chunk = whole if whole <= 256 else 128
        return Schedule(Workgroup(8, producer_registers=72), Multiplier("wgmma"), 64, chunk, 3, True)
    multiply = warp_multiplier(target, element)
    if is_half(element) and rows_are_aligned(element, rank, vocabulary) and whole <= 256:
        return Schedule(Workgroup(4, resident=2), multiply, 32, whole, 1 if target.transport == "registers" else 2)
    return Schedule(Workgroup(4, resident=2), multiply, 32, min(whole, 64), 1, not is_half(element))
