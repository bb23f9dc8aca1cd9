"""A layer's whole decoding step between its projections. docs/decoding-step.md describes it."""

from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

from trilith._driver.operators import declare
from trilith._driver.updating import UpdatingCall
from trilith._torch.checks import flag, mismatch
from trilith._torch.operator import Fields, Operator
from trilith._torch.updates import update
from trilith.dialect import kda
from trilith.kda import _arguments
from trilith.kda._convolution import is_silu

STEP = declare(kda.Step, UpdatingCall)
JOINED_STEP = declare(kda.JoinedStep, UpdatingCall)
SEPARATE_STEP = declare(kda.SeparateStep, UpdatingCall)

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
    norm_activation: str = "swish",
    norm_eps: float = 1e-6,
    state_indices: Tensor | None = None,
    null_slot: int = -1,
    out: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update`, the recurrence and `rms_norm_gated` for one token of each sequence, in one launch.

    The tokens come as the projections give them, and may be slices of one: q and k are [B, 1, H * K], v and `norm_gate`
    are [B, 1, HV * V], and beta is [B, 1, HV]. g is [B, 1, HV * K] for KDA, or [B, 1, HV] for the gated delta rule.
    The result is [B, 1, HV * V], and goes to `out` if that is given. There is no backward pass.

    `state` is [B, HV, K, V], or with `state_v_first` [B, HV, V, K]. It and `conv_state` are updated in place. With
    `state_indices` both are pools, and sequence n has the slot at [n].

    `conv_weight` [D, W], `conv_bias` [D] and `conv_state` [B, D, S] are each one tensor over the channels of q, k and v
    in that order, or each three tensors. `activation` follows the convolution, or without one stands in its place.
    There is a norm if `norm_weight` or `norm_gate` is given. The other arguments are those of `fused_recurrent_kda`.
    """
    fields = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "state": state,
        "silu": is_silu(activation),
        **_arguments.gate(use_gate_in_kernel, A_log, dt_bias, lower_bound),
        "scale": scale,
        "normalize": flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel),
        "beta_form": _arguments.beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        "state_v_first": state_v_first,
        "norm_weight": norm_weight,
        "norm_gate": norm_gate,
        "norm_gate_bias": _arguments.as_vector("norm_gate_bias", norm_gate_bias),
        "norm_activation": "silu" if norm_activation == "swish" else norm_activation,
        "norm_eps": norm_eps,
        "state_indices": state_indices,
        "null_slot": null_slot,
        "out": out,
    }
    operator, convolution = _convolution(conv_weight, conv_bias, conv_state)
    output: Tensor = update(operator, *{**operator.defaults, **fields, **convolution}.values())
    return output if out is None else out


def _convolution(weight: OneOrThree, bias: OneOrThree, state: OneOrThree) -> tuple[Operator, Fields]:
    if weight is None and bias is None and state is None:
        return STEP, {}
    given = {"conv_weight": weight, "conv_bias": bias, "conv_state": state}
    if not isinstance(weight, list | tuple):
        return JOINED_STEP, given
    fields = {}
    for name, each in (given | {"conv_bias": (None,) * 3} if bias is None else given).items():
        if not isinstance(each, list | tuple) or len(each) != 3:
            found = f"{len(each)} items" if isinstance(each, list | tuple) else type(each).__name__
            raise ValueError(mismatch(name, found, "three, for q, k and v, since conv_weight is a sequence"))
        fields[f"{name}_q"], fields[f"{name}_k"], fields[f"{name}_v"] = each
    return SEPARATE_STEP, fields
