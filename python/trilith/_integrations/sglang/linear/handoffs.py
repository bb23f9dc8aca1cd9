"""The forms in which SGLang's models hand a layer's work to the backend."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from trilith._integrations.sglang.linear.steps import Norm, Tokens


def tokens_of(layer: Any, mixed_qkv: Any, a: Tensor, b: Tensor) -> tuple[Tokens, Tensor | None]:
    """The second result is the output's gate, if the model expects to get that back."""
    heads, channels = layer.num_v_heads, layer.q_dim + layer.k_dim + layer.v_dim
    if isinstance(mixed_qkv, tuple):  # Qwen3.5, decoding under CUDA, leaves its two projections whole.
        qkvz, ba = mixed_qkv
        output_gate = qkvz[:, channels : channels + layer.v_dim].unflatten(1, (heads, -1))
        return Tokens(qkvz[:, :channels], ba[:, heads : 2 * heads], ba[:, :heads]), output_gate
    if getattr(layer, "_k3_deferred_f_b", False):  # Kimi K3, decoding on gfx950, leaves out the gate's last product.
        a = functional.linear(a, layer._k3_hip_fused_decode_args[0].flatten(0, 1))
    count = len(mixed_qkv)
    return Tokens(mixed_qkv, a.reshape(count, layer.dt_bias.numel()), b.reshape(count, heads)), None


def take_norm(layer: Any) -> Norm | None:
    """Kimi K3 and GLM offer their output's norm, and apply it themselves unless they learn that it was taken."""
    gate, parameters = getattr(layer, "_k3_onorm_gate", None), getattr(layer, "_k3_fused_decode_args", None)
    if gate is None or parameters is None:
        return None
    layer._k3_onorm_consumed = True
    *_, weight, eps = parameters
    return Norm(gate, weight, eps)
