"""A decoding step in plain PyTorch, from the references of its ops."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trilith._runtime.arguments import set_apart
from trilith.kda._reference.convolution import convolve_update
from trilith.kda._reference.forward import pooled
from trilith.kda._reference.norm import gated_norm

_RECURRENCE = "beta", "A_log", "dt_bias", "scale", "normalize", "gate_form", "lower_bound", "beta_form", "state_v_first"


@torch.no_grad()
def step(g: Tensor, state: Tensor, state_indices: Tensor | None, null_slot: int, **fields: Any) -> tuple[Tensor, ...]:
    """The output, and the states, which are updated in place."""
    states = {"state": state} | {name: each for name, each in fields.items() if name.startswith("conv_state")}
    set_apart(list(states), list(states.values()), range(len(states)))  # for its errors
    if state_indices is None:
        state_indices, null_slot = torch.arange(len(state), device=state.device), -1
    pool: dict[str, Any] = {"conv_state_indices": state_indices, "null_slot": null_slot, "silu": fields["silu"]}
    q, k, v = _convolved(fields, pool)
    heads, width = state.shape[1], state.shape[3 if fields["state_v_first"] else 2]
    q, k, v = q.unflatten(2, (-1, width)), k.unflatten(2, (-1, width)), v.unflatten(2, (heads, -1))
    g = g if g.shape[2] == heads else g.reshape(*g.shape[:2], heads, width)
    options = {name: fields[name] for name in _RECURRENCE}
    output, _ = pooled(state, state_indices, null_slot=null_slot, q=q, k=k, v=v, g=g, **options)
    weight, gate, bias = fields["norm_weight"], fields["norm_gate"], fields["norm_gate_bias"]
    if weight is not None or gate is not None:
        gate, form = None if gate is None else gate.reshape(v.shape), (fields["norm_activation"], fields["norm_eps"])
        [output] = gated_norm(output, gate, weight, None, bias, None, *form, prenorm=False, residual_in_fp32=False)
    return output.flatten(2) if fields["out"] is None else fields["out"].copy_(output.flatten(2)), *states.values()


def _convolved(fields: dict[str, Any], pool: dict[str, Any]) -> list[Any]:
    def update(x: Tensor, suffix: str) -> Any:
        return convolve_update(x, *(fields[f"conv_{name}{suffix}"] for name in ("state", "weight", "bias")), **pool)[0]

    parts = [fields[name] for name in "qkv"]
    if "conv_state" in fields:
        return list(update(torch.cat(parts, 2), "").split([each.shape[2] for each in parts], 2))
    if "conv_state_q" in fields:
        return [update(fields[name], f"_{name}") for name in "qkv"]
    return [functional.silu(each) if fields["silu"] else each for each in parts]
