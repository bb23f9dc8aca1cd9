"""Ops that only the fusion passes make: two primitives that share one kernel."""

from collections.abc import Mapping

from trilith.dialect.composite import Tensor, require_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.nsa import shapes
from trilith.dialect.nsa.base import Branch, Nsa, require_at_least, require_entries, require_lists

RANKED_GROUP_SIZES = (1, 2, 4, 8, 16)  # a group's rows must lie within one warp


class RankedAttention(Branch, dialect=Nsa, name="ranked_attention", pure=True):
    """`compressed_attention` with one entry for each block, and `select_blocks` by its probabilities."""

    q: Value
    k: Value
    v: Value
    key_length: Value
    block_counts: Value | None
    gate: Value | None
    addend: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    cu_entries: Value | None
    block_size: int
    scale: float
    output: Result
    lse: Result
    attention: Result
    indices: Result

    @property
    def stride(self) -> int:
        return self.block_size

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.POOLED

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size)
        require_entries(self, self.block_size)
        require_lists(self.indices, "indices", self.q, self.k)
        group = self.q.type.shape[2] // self.k.type.shape[2]
        require(group in RANKED_GROUP_SIZES, f"takes group sizes {RANKED_GROUP_SIZES}, found {group}")


class LocalAttention(Branch, dialect=Nsa, name="local_attention", pure=True):
    """`window_attention`, and as `forced` and `forced_lse` the attention over the blocks that every list holds.

    The window covers two of those three blocks, so their products are formed once.
    """

    q: Value
    k: Value
    v: Value
    gate: Value | None
    addend: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    window: int
    block_size: int
    scale: float
    output: Result
    lse: Result
    attention: Result
    forced: Result
    forced_lse: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.LOCAL

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size)
        require_at_least(2 * self.block_size, window=self.window)
        require_type(self.forced, "forced", self.output.type)
        require_type(self.forced_lse, "forced_lse", self.lse.type)
