"""Tile sizes, instructions and ring depths of the kernels that multiply by the projection."""

from dataclasses import dataclass, replace

from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, element_info
from trilith.dialect.targets import Target
from trilith.language.tiles import Multiplier, Ring
from trilith.lowering.choices import because, tunable
from trilith.lowering.host import Workgroup
from trilith.lowering.products import WARP_ROWS, padded, rows_are_aligned, suits_warpgroups, warp_multiplier

_LONGEST_CHUNK = 256  # a tensor map's box has no longer side
_ROOMY_SHARED_BYTES = 160 * 1024


@dataclass(frozen=True)
class Schedule:
    workgroup: Workgroup
    multiply: Multiplier
    columns: int  # of the vocabulary, in one tile
    chunk: int  # of the rank, in one product
    depth: int
    held_chunks: int  # A workgroup keeps its requests' embeddings if they have no more chunks than this.
    embeddings_in_shared: bool = False

    @property
    def rows(self) -> int:
        return self.workgroup.warps * WARP_ROWS

    def base_ring(self, element: ir.Type, weights: ir.Type) -> Ring:
        """For the base logits. If they are wider than the weights it has fewer slots, and so no more bytes."""
        depth = self.depth if element_bytes(element) <= element_bytes(weights) else max(self.depth // 2, 1)
        return Ring(depth, (self.rows, self.columns), element)


@dataclass(frozen=True)
class DraftSchedule(Schedule):
    """Every position reads the whole projection. The first two fields leave a part of it in the L2 cache."""

    alternating: bool = False  # Odd positions run backwards, and so start with what was read last.
    cached_megabytes: int = 0  # Hints keep so much, and have the rest and the base logits evicted first. Only with TMA.
    skips_padding: bool = False  # A warp that has no request multiplies nothing, if it multiplies alone.
    streams_at_once: int = 48  # whose best tokens are loaded together


@tunable
def for_markov(target: Target, element: ir.Type, rank: int, vocabulary: int) -> tuple[Schedule, ...]:
    """By ascending rows. A call runs the first that holds all of its requests, or else the last."""
    if suits_warpgroups(target, element, rank, vocabulary) and rank <= _LONGEST_CHUNK:
        because("The rank fits one TMA box, so a producer streams the projection past two warpgroups.")
        return (
            Schedule(Workgroup(8, producer_registers=72), Multiplier("wgmma"), 64, padded(rank, target), 3, 1, True),
        )
    return _for_product(target, element, rank, vocabulary)


@tunable
def for_draft(target: Target, element: ir.Type, rank: int, vocabulary: int) -> tuple[DraftSchedule, ...]:
    first, *larger = (DraftSchedule(**vars(each)) for each in _for_product(target, element, rank, vocabulary))
    if first.workgroup.producer_registers:
        because("Half of the L2 cache holds a part of the projection. All streams' best tokens are loaded at once.")
        first = replace(first, alternating=True, cached_megabytes=24, streams_at_once=132)
    elif larger:
        because("A small cache keeps only what was read last, and products take much of a small batch's time.")
        first = replace(first, alternating=True, skips_padding=True)
    return first, *larger


def _for_product(target: Target, element: ir.Type, rank: int, vocabulary: int) -> tuple[Schedule, ...]:
    chunk, multiply = min(padded(rank, target), _LONGEST_CHUNK), warp_multiplier(target, element)
    in_f32 = not element_info(element).native_mma
    if in_f32 or rank > 2 * _LONGEST_CHUNK or not rows_are_aligned(element, rank):
        because("A rank that is of f32, long or unaligned is taken in short chunks, one at a time.")
        return (Schedule(Workgroup(4, resident=2), multiply, 32, min(chunk, 64), 1, 1, in_f32),)
    if suits_warpgroups(target, element, rank, vocabulary):
        because("A deep ring keeps memory busy while the consumers find the previous token and gather its row.")
        depth = 4 if rank <= chunk else 3
        return (Schedule(Workgroup(4, producer_registers=72), Multiplier("wgmma"), 64, chunk, depth, 2, True),)
    columns = 32 if rank <= chunk and rows_are_aligned(element, vocabulary) else 16
    if target.transport != "registers":
        because("Asynchronous copies fill a ring of two slots, which leaves room for a second workgroup.")
        has_registers = rank <= chunk or target.lanes > 32  # beside the embeddings
        # A row of 64 columns is a whole cache line, which then only one L2 cache fetches.
        columns *= 2 if has_registers and target.shared_bytes >= _ROOMY_SHARED_BYTES else 1
        return (Schedule(Workgroup(4, resident=2), multiply, columns, chunk, 2, 2),)
    because("This chip's L2 is too small to share the projection, so a large batch gets larger workgroups.")
    few = Schedule(Workgroup(4, resident=2), multiply, columns, chunk, 1, 2)
    return few, replace(few, workgroup=Workgroup(8))
