"""Moves NSA's choice of blocks into the compressed branch, which has the same products."""

from dataclasses import dataclass

from trilith.dialect import nsa
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, producer
from trilith.passes.base import Pass
from trilith.passes.dataflow import agree, can_feed, replace, restore_order

_SHARED = ("q", "k", "lse", "key_length", "cu_seqlens_q", "cu_seqlens_k", "cu_entries", "block_size", "stride", "scale")


@dataclass(frozen=True)
class FuseRanking(Pass):
    """Joins an nsa.compressed_attention and the nsa.select_blocks that ranks by it into an nsa.ranked_attention."""

    name = "nsa-fuse-ranking"

    def run(self, module: ir.Operation) -> None:
        for select in ops_of(module, nsa.SelectBlocks):
            branch = producer(select.lse)
            if isinstance(branch, nsa.CompressedAttention) and _can_fuse(branch, select):
                _fuse(branch, select)


def _can_fuse(branch: nsa.CompressedAttention, select: nsa.SelectBlocks) -> bool:
    return (
        agree(branch, select, *_SHARED)
        and select.entry_length == select.stride == select.block_size
        and branch.q.type.shape[2] // branch.k.type.shape[2] in nsa.RANKED_GROUP_SIZES
        and can_feed([select.block_counts], [branch])
    )


def _fuse(branch: nsa.CompressedAttention, select: nsa.SelectBlocks) -> None:
    with ir.InsertionPoint(branch), branch.location:
        ranked = nsa.RankedAttention.taking(branch, block_counts=select.block_counts, indices=select.result.type)
    replace(select, result=ranked.indices)
    replace(branch, output=ranked.output, lse=ranked.lse, attention=ranked.attention)
    restore_order(ranked.operation.block)
