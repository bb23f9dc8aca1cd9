"""Kimi Delta Attention, with the names and arguments of flash-linear-attention 0.6.2. docs/kda.md defines it."""

from typing import Any as _Any

from torch import Tensor
from torch import dtype as _dtype

from trilith._integrations.fla import replace_ops as _replace_ops
from trilith._torch.calls import invoke as _invoke
from trilith._torch.checks import flag as _flag
from trilith.kda import _arguments, _drafts, _fla, _operators, _prefill, _recurrent, _splitting
from trilith.kda._convolution import causal_conv1d, causal_conv1d_update
from trilith.kda._drafts import tree_parents
from trilith.kda._gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from trilith.kda._layer import GatedDeltaNet, KimiDeltaAttention
from trilith.kda._norm import rms_norm_gated
from trilith.kda._step import decode_step

__all__ = [
    "GatedDeltaNet",
    "KimiDeltaAttention",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_kda_bwd_intra",
    "decode_step",
    "fused_kda_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "patch_fla",
    "rms_norm_gated",
    "tree_parents",
]


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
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
) -> tuple[_Any, ...]:
    """KDA over whole sequences, for training and prefill. Gives the output, and the final state or None.

    q and k are [B, T, H, K], v is [B, T, HV, V], g is [B, T, HV, K] and beta is [B, T, HV]. States are float32 and
    [N, HV, K, V], or with `state_v_first` [N, HV, V, K]. `A_log` has HV elements and `dt_bias` HV * K, in any shape.

    `split_sequences` scans each sequence in several segments at once, which is exact. By default long sequences with
    few heads are split. `disable_recompute` saves what the backward pass would compute again. `cu_seqlens_cpu`,
    `use_graph`, `max_num_seqs` and `chunk_size` tune FLA's kernels and change nothing here.

    The other keywords are for servers, and have no backward pass: see docs/serving.md. With `ssm_state_indices`,
    `initial_state` is a pool that is updated in place, and is the second result. The state after `snapshot_offsets`
    tokens goes to `snapshots`, or to the pool's slots `snapshot_indices`. `return_intermediate_states` adds a third
    result, the state that enters each chunk.
    """
    _arguments.refuse_context(cp_context)
    _arguments.check_chunk_size(chunk_size, lists_states=return_intermediate_states)
    fields = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
        "scale": scale,
        **_arguments.gate(use_gate_in_kernel, A_log, dt_bias, lower_bound),
        "normalize": _flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel),
        "beta_form": _arguments.beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        "state_v_first": _arguments.state_layout(state_v_first, transpose_state_layout),
        "safe_gate": safe_gate,
        "split": _splitting.splits(split_sequences, k, v, cu_seqlens),
        "output_final_state": _arguments.wants_state(output_final_state),
    }
    serving = _prefill.fields(ssm_state_indices, has_initial_state, snapshot_offsets, snapshot_indices, snapshots, out)
    if return_intermediate_states or _prefill.is_asked(serving):
        return _prefill.call(_operators.PREFILLS, fields | serving, null_slot, return_intermediate_states)
    operator = _operators.SAVING_CHUNK if _flag("disable_recompute", disable_recompute) else _operators.CHUNK
    return _arguments.output_and_state(_invoke(operator, fields))


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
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
    """KDA a token at a time, for decoding. It gives what `chunk_kda` gives, and has no backward pass.

    With `ssm_state_indices`, `initial_state` is a pool of states that is updated in place, and is the second result.
    Indices of shape [N] name the slot that each sequence starts from and ends in. With [N, W], sequence n starts from
    the slot at [n, num_accepted_tokens[n] - 1], or at [n, 0], and the state after its token t goes to the slot at
    [n, t]. `null_slot` and negative slots are never written; a sequence that starts from one has the output zero.

    With `intermediate_states` [R, W, *state], the pool is only read, and the state after token t of sequence n goes to
    [intermediate_state_indices[n], t] there. `parents` [N, W] makes the tokens a tree. `out` receives the output.
    """
    fields = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
        "scale": scale,
        **_arguments.gate(use_gate_in_kernel, A_log, dt_bias, lower_bound),
        "normalize": _flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel),
        "beta_form": _arguments.beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        "state_v_first": _arguments.state_layout(state_v_first, transpose_state_layout),
    }
    pool = ssm_state_indices, num_accepted_tokens, null_slot
    drafts = _drafts.fields(intermediate_states, intermediate_state_indices, parents, num_accepted_tokens)
    return _recurrent.recur(_recurrent.KDA, fields, output_final_state, *pool, drafts, out)


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: _dtype | None = None,
) -> Tensor:
    """The log decays that `use_gate_in_kernel` makes of a raw g of shape [B, T, HV, K]; in float32 by default."""
    gates: Tensor = _invoke(_operators.GATE, {"g": g, **_arguments.gate(True, A_log, dt_bias, lower_bound)})
    return gates if output_dtype in (None, gates.dtype) else gates.to(output_dtype)


def patch_fla() -> None:
    """`trilith.patch_fla` for the ops of this module alone."""
    _replace_ops("fla.ops.kda", chunk_kda, fused_recurrent_kda)
    _fla.replace_shared_ops()


def chunk_kda_bwd_intra(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    dAqk: Tensor,
    dAkk: Tensor,
    dq: Tensor,
    dk: Tensor,
    db: Tensor,
    dg: Tensor,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_size: int = 64,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    use_graph: bool = False,
    *,
    output_dtype: _dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One stage of FLA's backward pass: new dq, dk, db and dg, with what flows through the pairs within each chunk.

    `g` is each chunk's running sum of log decays in base 2. docs/kda-training.md has the formulas. db and dg come back
    in float32, and dq and dk in `output_dtype`, which is float32 or the dtype of q; by default in their own.
    `chunk_indices`, `lower_bound` and `use_graph` steer FLA's kernel and change nothing here.
    """
    _arguments.check_intra_options(dAqk, chunk_indices, chunk_size, lower_bound if safe_gate is True else None)
    tokens = {"q": q, "k": k, "g": g, "beta": beta, "cu_seqlens": cu_seqlens}
    gradients = {"dAqk": dAqk, "dAkk": dAkk, "dq": dq, "dk": dk, "db": db, "dg": dg}
    options = {"safe_gate": safe_gate, "output_element": _arguments.output_element(q, output_dtype)}
    dq, dk, db, dg = _invoke(_operators.INTRA_BACKWARD, {**tokens, **gradients, **options})
    return dq, dk, db, dg
