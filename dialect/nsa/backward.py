"""The gradients of NSA's primitives. None of them depends on the order in which workgroups run."""

from dataclasses import replace

from trilith.dialect.fields import Count, Gradient, Gradients, Length, Result, Tensor
from trilith.dialect.nsa import base
from trilith.dialect.nsa.base import ENTRIES, HK, ROWS, B, Scoring, V
from trilith.dialect.nsa.primitives import TOKENS, WIDTH, Combining, OverEntries, OverLists, Pooling
from trilith.dialect.spec import Declaration


def _addend(like: Tensor, leader: str = "q") -> Tensor:
    return replace(like, like=leader, optional=True, only="ir")


class BranchBackward(Scoring):
    """The gradients of a branch, from its `attention` and `lse` and the gradients of its `output` and `lse`.

    Each of `dq`, `dk` and `dv` includes its addend. `d_gate` has the gate's type, or without a gate the lse's.
    """

    q, k, v = base.QUERIES, base.KEYS, base.VALUES
    attention, lse = replace(base.OUTPUTS, public="output"), base.LSES  # A call has no gate, so the two are one.
    d_output, d_lse, gate = base.OUTPUTS, base.LSES.or_none(), base.GATE
    dq_addend, dk_addend, dv_addend = map(_addend, (q, k, v))
    cu_seqlens_q, cu_seqlens_k = base.QUERY_PACKING, base.KEY_PACKING
    scale = base.SCALE
    dq, dk, dv = (Gradient(like=name) for name in "qkv")
    d_gate = Result(ROWS, lambda op: op.element("lse" if op.gate is None else "gate"), like="gate", only="ir")


class CompressedBackward(
    OverEntries, BranchBackward, name="nsa.compressed_attention_backward", torch="nsa_compressed_attention_backward"
):
    k, v = base.POOLED_KEYS, base.POOLED_VALUES
    dk_addend, dv_addend = map(_addend, (k, v))
    key_length, cu_entries = Length(), base.PACKING


class SelectedBackward(
    OverLists, BranchBackward, name="nsa.selected_attention_backward", torch="nsa_selected_attention_backward"
):
    block_indices, block_counts = base.LISTS, base.COUNTS


class WindowBackward(BranchBackward, name="nsa.window_attention_backward", torch="nsa_window_attention_backward"):
    window = Count(1, public="window_size")


class CompressBackward(Pooling, name="nsa.compress_backward", torch="nsa_compress_backward"):
    """Each token's share of its block's gradient, plus `addend`. Only the shape of `x` is used."""

    x, d_result = TOKENS, Tensor((B, ENTRIES, HK, WIDTH), like="x")
    addend, cu_seqlens = _addend(TOKENS, "x"), base.PACKING
    result = Gradient(like="x")


class CombineBackward(Combining, name="nsa.gated_combine_backward", torch="nsa_gated_combine_backward"):
    """The gradients of the operands of `nsa.gated_combine`, from that of its result."""

    d_result = Tensor((*ROWS, V), like="branches")
    gradients = Gradients(of=("branches", "gates"))


class GateBackward(Declaration, name="nsa.gate_backward"):
    """The gradients of one term of a `gated_combine`."""

    branch, gate, d_output = Tensor((*ROWS, V)), base.GATES, Tensor((*ROWS, V), like="branch")
    d_branch, d_gate = Gradient(like="branch"), Gradient(like="gate")
