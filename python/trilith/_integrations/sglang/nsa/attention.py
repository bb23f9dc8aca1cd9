"""The layer through which a model asks for NSA."""

from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import attention_backends
from torch import Tensor

from trilith._integrations.sglang.nsa.refusals import check_backends
from trilith._integrations.sglang.nsa.steps import Sparsity
from trilith._torch.checks import finite_number, integer, mismatch


class SparseAttention(RadixAttention):
    """SGLang's `RadixAttention` with NSA in place of dense attention. The head counts are those of this rank."""

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        scaling: float,
        num_kv_heads: int,
        layer_id: int,
        *,
        v_head_dim: int = -1,
        block_size: int = 64,
        block_counts: int = 16,
        window_size: int = 0,
    ) -> None:
        check_backends(attention_backends())  # Any other would drop the gates, and attend to every key.
        super().__init__(num_heads, head_dim, scaling, num_kv_heads, layer_id, v_head_dim=v_head_dim)
        if num_heads % num_kv_heads:
            raise ValueError(mismatch("num_heads", num_heads, f"a multiple of the {num_kv_heads} of num_kv_heads"))
        self._sparsity = Sparsity(
            integer("block_size", block_size, 1),
            integer("block_counts", block_counts, 1),
            integer("window_size", window_size, 0),
            finite_number("scaling", scaling),
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, forward_batch: Any, *, gates: Tensor) -> Tensor:
        """`gates` is [tokens, heads, 3]: the factors on the compressed, selection and window branches."""
        if list(gates.shape) != (expected := [len(q), self.tp_q_head_num, 3]):
            raise ValueError(mismatch("gates", f"shape {list(gates.shape)}", expected))
        output: Tensor = super().forward(q, k, v, forward_batch, gates=gates)
        return output
