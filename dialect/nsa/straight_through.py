"""The straight-through estimator, which lets the selection branch's gradient reach the scores that chose its blocks.

Each listed *free* block, one from 1 to two before the query's own, has a weight on the exponentials of its tokens.
The weight is 1, but it is differentiated as if it were the block's importance over the group's size.
"""

from trilith.dialect.fields import WIDE, Count, Gradient, Length, Result, Tensor
from trilith.dialect.nsa import base
from trilith.dialect.nsa.base import Compressed, Scoring


class BlockWeightsBackward(Scoring, name="nsa.block_weights_backward"):
    """The gradient of each slot's weight, from a gated `selected_attention`; 0 where a slot holds no free block."""

    q, k, v, attention, lse = base.QUERIES, base.KEYS, base.VALUES, base.OUTPUTS, base.LSES
    d_output, gate, block_indices = base.OUTPUTS, base.GATE, base.LISTS
    cu_seqlens_q, cu_seqlens_k = base.QUERY_PACKING, base.KEY_PACKING
    block_size, scale = Count(1), base.SCALE
    d_weights = Result(like="block_indices", element=WIDE)


class ImportanceBackward(Compressed, name="nsa.importance_backward"):
    """Takes the gradient of the weights back to the operands of `select_blocks`.

    `lse` counts as an input of its own, so `d_lse` still has to pass through `compressed_attention_backward`.
    """

    q, k, lse, block_indices = base.QUERIES, base.POOLED_KEYS, base.LSES, base.LISTS
    d_weights, key_length = Tensor(base.LISTS.axes, WIDE), Length()
    cu_seqlens_q, cu_seqlens_k, cu_entries = base.QUERY_PACKING, base.KEY_PACKING, base.PACKING
    block_size, entry_length, stride, scale = Count(1), base.ENTRY_LENGTH, base.STRIDE, base.SCALE
    dq, dk, d_lse = (Gradient(like=name) for name in ("q", "k", "lse"))

    def check(self) -> None:
        super().check()
        base.check_nesting(self.entry_length, self.stride, self.block_size)
