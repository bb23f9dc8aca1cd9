"""Builds the stages of KDA's backward pass."""

from collections.abc import Callable
from typing import Any

from trilith.dialect import kda
from trilith.dialect.definition import Op, Value
from trilith.dialect.kda.base import f32
from trilith.dialect.mlir import ir
from trilith.kda._emit import transforms


def _intra_backward(dAqk: Value, dAkk: Value, output_bits: int, **fields: Any) -> Op:
    chosen = {16: fields["q"].type.element_type, 32: f32()}.get(output_bits)
    results = {f"new_{name}": kda.retyped(fields[name], f32()) for name in ("db", "dg")}
    for name in ("dq", "dk"):
        results[f"new_{name}"] = fields[name].type if chosen is None else kda.retyped(fields[name], chosen)
    return kda.IntraBackward(d_scores=dAqk, d_overlaps=dAkk, **fields, **results)


def _parameter_types(fields: dict[str, Any]) -> list[ir.Type]:
    return [fields[name].type for name in ("a_log", "dt_bias") if fields.get(name) is not None]


def _gate_backward(g: Value, A_log: Value = None, lower_bound: float | None = None, **fields: Any) -> Op:
    fields |= {"a_log": A_log, "gate_form": "softplus" if lower_bound is None else "bounded"}
    return kda.GateBackward(
        g, **fields, lower_bound=lower_bound or 0.0, dg=g.type, d_parameters=_parameter_types(fields)
    )


def _chunk_backward(
    v: Value,
    d_output: Value,
    state_v_first: bool,
    split: bool,
    initial_state: Value = None,
    d_final_state: Value = None,
    **given: Any,
) -> list[Value]:
    fields = transforms(**given)
    q, width = fields["q"], fields["q"].type.shape[3]
    types = kda.prepared_types(q, fields["g"])
    prepared = kda.Prepare(**fields, **types)
    carried = {name: getattr(prepared, name) for name in types if name not in ("inverse", "remainder")}
    carried |= {"cu_seqlens": fields.get("cu_seqlens"), "state_v_first": state_v_first}
    remainder = None if v.type.element_type == f32() else prepared.remainder
    forward = kda.scan(split, **carried, remainder=remainder, v=v, initial_state=initial_state)
    backward = (kda.SplitScanBackward if split else kda.ScanBackward)(
        **carried,
        inverse=prepared.inverse,
        d_output=d_output,
        d_final_state=d_final_state,
        **kda.scanned_back_types(d_output, width, state_v_first),
    )
    inputs = kda.InputsBackward(
        **fields,
        v=v,
        states=forward.states,
        updates=forward.updates,
        d_output=d_output,
        d_states=backward.d_states,
        d_residuals=backward.d_residuals,
        **{f"d{name}": fields[name].type for name in ("q", "k", "g", "beta")},
        dv=v.type,
        d_parameters=_parameter_types(fields),
    )
    return [*inputs.results, *([] if initial_state is None else [backward.d_initial_state])]


BUILDERS: dict[str, Callable[..., Op | list[Value]]] = {
    "kda_intra_backward": _intra_backward,
    "kda_chunk_backward": _chunk_backward,
    "kda_gate_backward": _gate_backward,
}
