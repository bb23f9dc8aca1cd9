"""Builds the ops of the kda dialect."""

from collections.abc import Callable
from typing import Any

from trilith.dialect import kda
from trilith.dialect.composite import size_of, tensor_size, tensor_type
from trilith.dialect.definition import Op, Value
from trilith.dialect.donation import donate
from trilith.dialect.kda.base import f32
from trilith.dialect.structure import producer, users


def _gate_fields(A_log: Value = None, dt_bias: Value = None, lower_bound: float | None = None) -> dict[str, Any]:
    form = "softplus" if lower_bound is None else "bounded"
    return {"a_log": A_log, "dt_bias": dt_bias, "gate_form": form, "lower_bound": lower_bound or 0.0}


def transforms(
    q: Value,
    activate_gate: bool,
    beta_factor: int,
    A_log: Value = None,
    dt_bias: Value = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    **rest: Any,
) -> dict[str, Any]:
    """An operator's fields as those of a `kda.Transforming` op. The others pass through."""
    gate = _gate_fields(A_log, dt_bias, lower_bound) if activate_gate else {"gate_form": "given", "lower_bound": 0.0}
    beta_form = next(form for form, factor in kda.BETA_FACTORS.items() if (factor or 0) == beta_factor)
    return rest | gate | {"q": q, "scale": q.type.shape[3] ** -0.5 if scale is None else scale, "beta_form": beta_form}


def _results(fields: dict[str, Any]) -> dict[str, Any]:
    q, v = fields["q"], fields["v"]
    return {"output": v.type, "final_state": kda.states_type(v, q.type.shape[3], fields["state_v_first"])}


def _chunk(output_final_state: bool, **fields: Any) -> Op:
    """A final state that the function does not return is never stored."""
    return kda.Chunk(**transforms(**fields), **_results(fields))


def _recurrent(output_final_state: bool, **fields: Any) -> Op:
    return kda.Recurrent(**transforms(**fields), null_slot=-1, **_results(fields))


def _pooled(
    initial_state: Value,
    ssm_state_indices: Value = None,
    draft_state_indices: Value = None,
    num_accepted_tokens: Value = None,
    **fields: Any,
) -> Op:
    """To Python an update changes the pool; in the IR it gives a new value, which the next update takes."""
    pool = initial_state
    while updates := [op for op in users(pool) if isinstance(op, kda.Recurrent) and op.slots is not None]:
        pool = updates[0].final_state
    storage = view.storage if isinstance(view := producer(pool), kda.Strided) else pool
    if producer(storage) is None:
        donate(storage)
    slots = draft_state_indices if ssm_state_indices is None else ssm_state_indices
    pooling = {"initial_state": pool, "slots": slots, "accepted": num_accepted_tokens}
    return kda.Recurrent(**transforms(**fields), **pooling, output=fields["v"].type, final_state=pool.type)


def _strided(storage: Value, layout: Value, rank: int) -> Op:
    """`layout` is empty, and has the shape [0, offset, *shape, *strides]."""
    axes = range(2, 2 + rank)
    sizes = [tensor_size(layout, axis) for axis in axes if size_of(layout, axis) is None]
    strides = [tensor_size(layout, axis) for axis in range(axes.stop, layout.type.rank)]
    result = tensor_type([size_of(layout, axis) for axis in axes], storage.type.element_type)
    return kda.Strided(storage, tensor_size(layout, 1), sizes, strides, result)


def _gate(g: Value, **fields: Any) -> Op:
    return kda.Gate(g, **_gate_fields(**fields), result=kda.retyped(g, f32()))


BUILDERS: dict[str, Callable[..., Op]] = {
    "kda_chunk": _chunk,
    "kda_gate": _gate,
    "kda_pooled": _pooled,
    "kda_recurrent": _recurrent,
    "kda_strided": _strided,
}
