"""Kimi Delta Attention in plain PyTorch: the recurrence that defines it, token by token."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from trilith._torch.declared import DECLARED
from trilith._torch.precision import wide_type, widen
from trilith.dialect.kda import BETA_FACTORS, NORM_EPSILON, SavingChunk
from trilith.kda._reference.slots import rows_of


def normalized(x: Tensor) -> Tensor:
    """x / sqrt(|x|^2 + 1e-6). A large x is scaled down first, or its squares could overflow."""
    largest = x.detach().abs().amax(-1, keepdim=True).clamp(min=1)
    x = x / largest
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPSILON / largest.square())


def gate(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, gate_form: str, lower_bound: float) -> Tensor:
    x = widen(g) if dt_bias is None else widen(g) + dt_bias.to(wide_type(g)).view(g.shape[-2:])
    rate = 1.0 if A_log is None else A_log.to(x.dtype).exp()[:, None]
    return -rate * softplus(x) if gate_form == "softplus" else lower_bound * torch.sigmoid(rate * x)


def transformed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    gate_form: str = "given",
    lower_bound: float = 0.0,
    beta_form: str = "given",
) -> tuple[Tensor, ...]:
    """q, k, v, g and beta as `step` takes them: one head for each value head, and the scale in q."""
    q, k, v, g, beta = (each.to(wide_type(q)) for each in (q, k, v, g, beta))
    if normalize:
        q, k = normalized(q), normalized(k)
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], dim=2) for each in (q, k))
    g = g if g.dim() == q.dim() else g[..., None]
    g = g if gate_form == "given" else gate(g, A_log, dt_bias, gate_form, lower_bound)
    return q, k, v, g, factor * beta.sigmoid() if (factor := BETA_FACTORS[beta_form]) else beta


def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """One token's output, and the state after it. The state is K first."""
    state = state * g.exp()[..., None]
    update = beta[..., None] * (v - (k[..., None] * state).sum(-2))
    state = state + k[..., None] * update[..., None, :]
    return (q[..., None] * state).sum(-2), state


def attention(
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    output_final_state: bool = True,
    safe_gate: bool = False,
    split: bool = False,
    **inputs: Any,
) -> list[Tensor]:
    """The output, and if asked for the final state. `safe_gate` and `split` change no mathematics."""
    tokens = transformed(**inputs)
    (batch, length, heads, key_width), v = tokens[0].shape, tokens[2]
    edges = [0, length] if cu_seqlens is None else cu_seqlens.clamp(0, length).tolist()
    if initial_state is None:
        states = v.new_zeros(batch * (len(edges) - 1), heads, key_width, v.shape[3])
    else:
        states = (initial_state.mT if state_v_first else initial_state).to(v.dtype)
    outputs, finals = [v.new_zeros(v[:, :1].shape)] * length, [states[:0]]
    # Each tensor is cut up once. The gradient of every separate slice would be as large as the whole tensor.
    rows = list(zip(*(each.unbind(1) for each in tokens), strict=True))
    firsts = states.reshape(len(edges) - 1, batch, *states.shape[1:]).unbind()
    for state, (start, end) in zip(firsts, pairwise(edges), strict=True):
        for row in range(start, end):
            output, state = step(state, *rows[row])
            outputs[row] = output[:, None]
        finals.append(state)
    output, final = torch.cat([v[:, :0], *outputs], dim=1).to(inputs["v"].dtype), torch.cat(finals)
    return [output, (final.mT if state_v_first else final).contiguous()][: 1 + output_final_state]


def saving_attention(saves: bool, **fields: Any) -> list[Tensor]:
    """Autograd takes the reference backwards, so what would be saved for the kernels is left unwritten."""
    results = attention(**fields)
    if saves:
        saving = DECLARED[SavingChunk]
        results += saving.allocate(fields | {"saves": True})[len(results) :]
    return results


@torch.no_grad()
def pooled(
    initial_state: Tensor,
    ssm_state_indices: Tensor | None = None,
    draft_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    null_slot: int = -1,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    out: Tensor | None = None,
    **inputs: Any,
) -> tuple[Tensor, Tensor]:
    """The output, and the pool `initial_state`, which is updated in place."""
    v, pool = inputs["v"], initial_state.mT if state_v_first else initial_state
    tokens = [each.flatten(0, 1) for each in transformed(**inputs)]
    output = v.new_zeros(v.shape)

    def is_real(slot: int) -> bool:
        return 0 <= slot < len(pool) and slot != null_slot

    for number, (start, end) in enumerate(rows_of(v, cu_seqlens)):
        if draft_state_indices is not None:
            slots = draft_state_indices[number].tolist()
        else:
            assert ssm_state_indices is not None
            slots = [int(ssm_state_indices[number])] * max(end - start, 1)
        accepted = 1 if num_accepted_tokens is None else min(max(int(num_accepted_tokens[number]), 1), len(slots))
        if not is_real(slots[accepted - 1]):
            continue
        state = pool[slots[accepted - 1]].to(tokens[0].dtype)
        for token, row in enumerate(range(start, end)):
            output.flatten(0, 1)[row], state = step(state, *(each[row] for each in tokens))
            if token < len(slots) and is_real(slots[token]):
                pool[slots[token]] = state
    return output if out is None else out.copy_(output), initial_state
