"""The straight-through estimator, which lets the selection branch's gradient reach the scores that chose its blocks.

Each listed *free* block, one from 1 to two before the query's own, has a weight on the exponentials of its tokens.
The weight is 1, but it is differentiated as if it were the block's importance over the group's size.
"""

from collections.abc import Mapping

from trilith.dialect.composite import Tensor, require_type, size_of, tensor_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.mlir import ir
from trilith.dialect.nsa import shapes
from trilith.dialect.nsa.base import Nsa, Scoring, require_at_least, require_entries


def weights_type(block_indices: Value) -> ir.Type:
    return tensor_type([size_of(block_indices, axis) for axis in range(4)], ir.F32Type.get())


class BlockWeightsBackward(Scoring, dialect=Nsa, name="block_weights_backward", pure=True):
    """The gradient of each slot's weight, from a gated `selected_attention`; 0 where a slot holds no free block."""

    q: Value
    k: Value
    v: Value
    attention: Value
    lse: Value
    d_output: Value
    gate: Value | None
    block_indices: Value
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    block_size: int
    scale: float
    d_weights: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.with_gradients(shapes.RAW)

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size)
        require_type(self.d_weights, "d_weights", weights_type(self.block_indices))


class ImportanceBackward(Scoring, dialect=Nsa, name="importance_backward", pure=True):
    """Takes the gradient of the weights back to the operands of `select_blocks`.

    `lse` counts as an input of its own, so `d_lse` still has to pass through `compressed_attention_backward`.
    """

    q: Value
    k: Value
    lse: Value
    block_indices: Value
    d_weights: Value
    key_length: Value
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    cu_entries: Value | None
    block_size: int
    entry_length: int
    stride: int
    scale: float
    dq: Result
    dk: Result
    d_lse: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.SCORING | {"d_weights": Tensor(shapes.RAW["block_indices"].axes, ("f32",))}

    def check(self) -> None:
        super().check()
        block_size, length, stride = self.block_size, self.entry_length, self.stride
        require_entries(self, length)
        nested = length <= block_size and block_size % stride == length % stride == 0
        require(nested, "needs entries no longer than blocks, and a stride that divides both")
        for result, operand in (("dq", self.q), ("dk", self.k), ("d_lse", self.lse)):
            require_type(getattr(self, result), result, operand.type)
