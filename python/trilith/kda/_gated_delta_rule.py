"""The gated delta rule: KDA with one gate for each head. docs/gated-delta-rule.md describes it."""

from typing import Any

from torch import Tensor

from trilith._torch.calls import invoke
from trilith._torch.checks import flag, mismatch, tensor
from trilith._torch.operator import Fields
from trilith._torch.precision import widen
from trilith.kda import _arguments, _drafts, _operators, _prefill, _recurrent, _splitting

_CHUNK_SIZES = (16, 32, 64)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
    split_sequences: bool | None = None,
    ssm_state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_slot: int = -1,
    snapshot_offsets: Tensor | None = None,
    snapshot_indices: Tensor | None = None,
    snapshots: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Any, ...]:
    """`chunk_kda` for a g of shape [B, T, HV], with the same pools. `A_log` and `dt_bias` have HV elements each.

    `cu_seqlens_cpu`, `chunk_indices`, `use_graph`, `max_num_seqs` and `chunk_size` tune FLA's kernels and change
    nothing here.
    """
    _arguments.refuse_context(cp_context)
    _arguments.check_chunk_size(chunk_size, _CHUNK_SIZES, return_intermediate_states)
    fields = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
        "scale": scale,
        **_arguments.gate(use_gate_in_kernel, A_log, dt_bias, None),
        "normalize": flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel),
        "beta_form": _arguments.beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        "state_v_first": _arguments.state_layout(state_v_first, transpose_state_layout),
        "split": _splitting.splits(split_sequences, k, v, cu_seqlens),
        "output_final_state": _arguments.wants_state(output_final_state),
    }
    serving = _prefill.fields(ssm_state_indices, has_initial_state, snapshot_offsets, snapshot_indices, snapshots, out)
    if return_intermediate_states or _prefill.is_asked(serving):
        return _prefill.call(_operators.GDN_PREFILLS, fields | serving, null_slot, return_intermediate_states)
    operator = _operators.GDN_SAVING_CHUNK if flag("disable_recompute", disable_recompute) else _operators.GDN_CHUNK
    return _arguments.output_and_state(invoke(operator, fields))


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    null_slot: int = -1,
    intermediate_states: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    parents: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_kda` for a g of shape [B, T, HV], with the same pools. It has no backward pass.

    Without `g` nothing decays, and without `beta` that is 1. `gk` has further log decays, one for each key channel.
    """
    if gv is not None:
        raise NotImplementedError(mismatch("gv", type(gv).__name__, "None: values have no gate of their own"))
    if g is None and use_gate_in_kernel:
        raise ValueError(mismatch("g", None, "the raw gate, since use_gate_in_kernel is set"))
    fields = {
        "q": q,
        "k": k,
        "v": v,
        "g": _for_each_head(v, 0.0) if g is None else g,
        "beta": _for_each_head(v, 1.0) if beta is None else beta,
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
        "scale": scale,
        **_arguments.gate(use_gate_in_kernel, A_log, dt_bias, None),
        "normalize": flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel),
        "beta_form": _arguments.beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        "state_v_first": _arguments.state_layout(state_v_first, transpose_state_layout),
    }
    pool = ssm_state_indices, num_accepted_tokens, null_slot
    drafts = _drafts.fields(intermediate_states, intermediate_state_indices, parents, num_accepted_tokens)
    if gk is None:
        return _recurrent.recur(_recurrent.GDN, fields, output_final_state, *pool, drafts, out)
    return _recurrent.recur(_recurrent.KDA, _with_channel_gates(fields, gk), output_final_state, *pool, drafts, out)


def _for_each_head(v: Tensor, value: float) -> Tensor:
    return tensor("v", v).new_full(v.shape[:3], value)


def _with_channel_gates(fields: Fields, gk: Tensor) -> Fields:
    """KDA's fields, with both gates as one."""
    g, shape = tensor("g", fields["g"]), [*tensor("v", fields["v"]).shape[:3], *tensor("k", fields["k"]).shape[-1:]]
    for name, given, expected in (("g", g, shape[:3]), ("gk", tensor("gk", gk), shape)):
        if list(given.shape) != expected:
            raise ValueError(mismatch(name, f"shape {list(given.shape)}", expected))
    gate = {name: fields.get(name) for name in ("A_log", "dt_bias", "gate_form")} | {"g": g[..., None]}
    log_decays = widen(g[..., None]) if fields["gate_form"] == "given" else invoke(_operators.GATE, gate)
    return fields | {"g": log_decays + gk, "gate_form": "given", "A_log": None, "dt_bias": None}
