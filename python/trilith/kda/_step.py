"""A layer's whole decoding step between its projections. docs/fusion.md describes it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trilith.kda._convolution import causal_conv1d_update
from trilith.kda._norm import rms_norm_gated

OneOrThree: TypeAlias = Tensor | Sequence[Tensor | None] | None


def decode_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    conv_weight: OneOrThree = None,
    conv_bias: OneOrThree = None,
    conv_state: OneOrThree = None,
    activation: str | None = "silu",
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = True,
    use_beta_sigmoid_in_kernel: bool = True,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    norm_weight: Tensor | None = None,
    norm_gate: Tensor | None = None,
    norm_gate_bias: Tensor | None = None,
    norm_activation: str = "sigmoid",
    norm_eps: float = 1e-6,
    state_indices: Tensor | None = None,
    null_slot: int = -1,
) -> Tensor:
    """`causal_conv1d_update`, the recurrence and `rms_norm_gated` for one token of each sequence, in one launch.

    The tokens come as the projections give them, and may be slices of one: q and k are [B, 1, H * K], v and `norm_gate`
    are [B, 1, HV * V], and beta is [B, 1, HV]. g is [B, 1, HV * K] for KDA, or [B, 1, HV] for the gated delta rule.
    The result is [B, 1, HV * V]. There is no backward pass.

    `state` is [B, HV, K, V], or with `state_v_first` [B, HV, V, K]. It and `conv_state` are updated in place. With
    `state_indices` both are pools, and sequence n has the slot at [n].

    `conv_weight` [D, W], `conv_bias` [D] and `conv_state` [B, D, S] are each one tensor over the channels of q, k and v
    in that order, or each three tensors. `activation` follows the convolution, or without one stands in its place.
    There is a norm if `norm_weight` or `norm_gate` is given. The other arguments are those of `fused_recurrent_kda`.
    """
    from trilith.kda import fused_recurrent_gated_delta_rule, fused_recurrent_kda

    parts = [q, k, v]
    pool: dict[str, Any] = {"activation": activation, "conv_state_indices": state_indices, "null_slot": null_slot}
    if isinstance(conv_state, Tensor):
        joined: Any = conv_weight, conv_bias
        mixed = causal_conv1d_update(torch.cat(parts, 2), conv_state, None, *joined, **pool)[0]
        parts = list(mixed.split([each.shape[2] for each in parts], 2))  # type: ignore[no-untyped-call]
    elif conv_state is not None:
        rows: Any = zip(parts, conv_state, conv_weight, conv_bias or [None] * 3, strict=True)  # type: ignore[arg-type]
        parts = [causal_conv1d_update(x, cache, None, weight, bias, **pool)[0] for x, cache, weight, bias in rows]
    elif activation is not None:
        parts = [torch.nn.functional.silu(each) for each in parts]
    batch, heads, width = len(q), state.shape[1], state.shape[3 if state_v_first else 2]
    q, k = (each.reshape(batch, 1, each.shape[2] // width, width) for each in parts[:2])
    v = parts[2].reshape(batch, 1, heads, v.shape[2] // heads)
    options: dict[str, Any] = {
        "beta": beta,
        "A_log": A_log,
        "dt_bias": dt_bias,
        "scale": scale,
        "initial_state": state,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        "use_gate_in_kernel": use_gate_in_kernel,
        "use_beta_sigmoid_in_kernel": use_beta_sigmoid_in_kernel,
        "allow_neg_eigval": allow_neg_eigval,
        "state_v_first": state_v_first,
        "ssm_state_indices": torch.arange(batch, device=q.device) if state_indices is None else state_indices,
        "null_slot": null_slot,
    }
    if g.shape[2] == heads:
        o = fused_recurrent_gated_delta_rule(q, k, v, g, **options)[0]
    else:
        o = fused_recurrent_kda(q, k, v, g.reshape(batch, 1, heads, width), lower_bound=lower_bound, **options)[0]
    if norm_weight is None and norm_gate is None:
        return o.flatten(2)
    gate = None if norm_gate is None else norm_gate.reshape(o.shape)
    y: Any = rms_norm_gated(o, gate, norm_weight, None, norm_activation, eps=norm_eps, g_bias=norm_gate_bias)
    return y.flatten(2)  # type: ignore[no-any-return]
