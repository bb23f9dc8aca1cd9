"""Ops that only the fusion passes make: two primitives that share one kernel."""

from trilith.dialect.fields import Count, Length
from trilith.dialect.nsa import base
from trilith.dialect.nsa.base import HK, HQ, Branch, Compressed
from trilith.dialect.spec import require

RANKED_GROUP_SIZES = (1, 2, 4, 8, 16)  # a group's rows must lie within one warp


class RankedAttention(Branch, Compressed, name="nsa.ranked_attention"):
    """`compressed_attention` with one entry for each block, and `select_blocks` by its probabilities."""

    q, k, v, key_length = base.QUERIES, base.POOLED_KEYS, base.POOLED_VALUES, Length()
    block_counts, gate, addend = base.COUNTS, base.GATE, base.ADDEND
    cu_seqlens_q, cu_seqlens_k, cu_entries = base.QUERY_PACKING, base.KEY_PACKING, base.PACKING
    block_size, scale = Count(1), base.SCALE
    indices = base.CHOSEN

    @property
    def stride(self) -> int:
        return self.block_size

    entry_length = stride

    @property
    def slots(self) -> int:
        return base.slots_of(self, "indices")

    def check(self) -> None:
        super().check()
        group = self.size(HQ) // self.size(HK)
        require(group in RANKED_GROUP_SIZES, f"takes group sizes {RANKED_GROUP_SIZES}, found {group}")


class LocalAttention(Branch, name="nsa.local_attention"):
    """`window_attention`, and as `forced` and `forced_lse` the attention over the blocks that every list holds.

    The window covers two of those three blocks, so their products are formed once.
    """

    q, k, v, gate, addend = base.QUERIES, base.KEYS, base.VALUES, base.GATE, base.ADDEND
    cu_seqlens_q, cu_seqlens_k = base.QUERY_PACKING, base.KEY_PACKING
    window, block_size, scale = Count(1), Count(1), base.SCALE
    forced, forced_lse = base.OUTPUT, base.LSE

    def check(self) -> None:
        super().check()
        least = 2 * self.block_size
        require(self.window >= least, f"window must be {least} or more, found {self.window}")
