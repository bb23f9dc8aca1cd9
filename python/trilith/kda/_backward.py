"""KDA's derivative, and the operators that compute gradients."""

import torch
from torch import Tensor

from trilith._torch.autograd import DERIVATIVES, Derivative, Gradients
from trilith._torch.calls import call
from trilith._torch.checks import Count, Flag, Rule, finite_number, integer, mismatch, tensor
from trilith._torch.operator import Fields, Operator, Results, as_tuple
from trilith._torch.registration import register
from trilith.kda import _checks as kda_checks
from trilith.kda import _operators as kda
from trilith.kda._reference import backward as reference

_ATTENTION = kda.ATTENTION_PARAMETERS
_CHUNK_LENGTHS = (32, 64)
_SAFE_GATE = -5


def _check_intra(fields: Fields) -> None:
    (batch, _, heads, _), (_, _, value_heads, length) = fields["q"].shape, fields["dAqk"].shape
    if value_heads % heads:
        raise ValueError(mismatch("g", f"{value_heads} heads", f"a multiple of the {heads} heads of q"))
    if length not in _CHUNK_LENGTHS:
        raise ValueError(mismatch("dAqk", f"chunk length {length}", "32 or 64"))
    if fields["cu_seqlens"] is not None and batch != 1:
        raise ValueError(mismatch("q", f"batch {batch}", "1, since cu_seqlens packs the sequences"))


def _intra_results(fields: Fields) -> tuple[Tensor, ...]:
    dtypes = reference.intra_dtypes(fields["q"], fields["dq"], fields["dk"], fields["output_bits"])
    addends = (fields[name] for name in ("dq", "dk", "db", "dg"))
    return tuple(each.new_empty(each.shape, dtype=dtype) for each, dtype in zip(addends, dtypes, strict=True))


INTRA_BACKWARD = register(
    Operator(
        "kda_intra_backward",
        {
            **{name: _ATTENTION[name] for name in ("q", "k", "g", "beta")},
            **dict.fromkeys(("dAqk", "dAkk"), Rule(("batch", "query length", "value head count", "chunk length"))),
            **{"dq": _ATTENTION["g"], "dk": _ATTENTION["g"], "db": _ATTENTION["beta"], "dg": _ATTENTION["g"]},
            "cu_seqlens": _ATTENTION["cu_seqlens"],
            "safe_gate": Flag(),
            "output_bits": Count(0),
        },
        result_count=4,
        allocate=_intra_results,
        reference=reference.intra_backward,
        check_sizes=_check_intra,
    )
)


def check_options(dAqk: object, chunk_indices: object, chunk_size: object, safe_bound: object) -> None:
    """The kernels find each chunk from the boundaries, so a table of chunks is never read."""
    if safe_bound is not None and not _SAFE_GATE <= finite_number("lower_bound", safe_bound) < 0:
        raise ValueError(
            mismatch("lower_bound", safe_bound, f"a number from {_SAFE_GATE} to 0, since safe_gate is set")
        )
    if integer("chunk_size", chunk_size, 1) not in _CHUNK_LENGTHS:
        raise ValueError(mismatch("chunk_size", chunk_size, "32 or 64"))
    if tuple(shape := tensor("dAqk", dAqk).shape)[-1:] != (chunk_size,):
        raise ValueError(mismatch("dAqk", f"shape {list(shape)}", f"a last axis of chunk_size, which is {chunk_size}"))
    if chunk_indices is not None and tuple(shape := tensor("chunk_indices", chunk_indices).shape)[1:] != (2,):
        raise ValueError(mismatch("chunk_indices", f"shape {list(shape)}", "[chunk count, 2]"))


def output_bits(q: object, output_dtype: object) -> int:
    if output_dtype is None or output_dtype is torch.float32:
        return 0 if output_dtype is None else 32
    if output_dtype is not (dtype := tensor("q", q).dtype):
        raise TypeError(mismatch("output_dtype", output_dtype, f"None, torch.float32, or {dtype} like q"))
    return 16


def _gradients(fields: Fields) -> list[Tensor]:
    return [fields[name].new_empty(fields[name].shape) for name in reference.differentiable(fields)]


CHUNK_BACKWARD = register(
    Operator(
        "kda_chunk_backward",
        _ATTENTION
        | {"safe_gate": Flag(), "split": Flag()}
        | {"d_output": _ATTENTION["v"], "d_final_state": _ATTENTION["initial_state"]},
        result_count=lambda fields: len(reference.differentiable(fields)),
        allocate=_gradients,
        reference=reference.attention_backward,
        check_sizes=kda_checks.check_attention,
    )
)


GATE_BACKWARD = register(
    Operator(
        "kda_gate_backward",
        kda.GATE.parameters | {"d_gates": _ATTENTION["g"]},
        result_count=lambda fields: len(reference.differentiable(fields)),
        allocate=_gradients,
        reference=reference.gate_backward,
        check_sizes=kda_checks.check_gate,
    )
)


def _call(operator: Operator, fields: Fields) -> tuple[Tensor, ...]:
    return as_tuple(call(operator, *map(fields.get, operator.parameters)))


def _by_name(operator: Operator, fields: Fields) -> Gradients:
    return dict(zip(reference.differentiable(fields), _call(operator, fields), strict=True))


def _keep_inputs(fields: Fields) -> tuple[Results, Fields]:
    """All else is computed again, which costs about as much as a forward pass and keeps nothing alive in between."""
    return _call(kda.CHUNK, fields), fields


def _differentiate(kept: Fields, d_output: Tensor | None, d_final_state: Tensor | None = None) -> Gradients:
    if d_output is None:
        d_output = torch.zeros_like(kept["v"])
    return _by_name(CHUNK_BACKWARD, kept | {"d_output": d_output, "d_final_state": d_final_state})


DERIVATIVES[kda.CHUNK] = Derivative(_keep_inputs, _differentiate)
DERIVATIVES[kda.GATE] = Derivative(
    lambda fields: (_call(kda.GATE, fields)[0], fields),
    lambda kept, d_gates: _by_name(GATE_BACKWARD, kept | {"d_gates": d_gates}),
)
