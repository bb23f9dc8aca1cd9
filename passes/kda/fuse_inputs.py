"""Moves KDA's input transforms into the kernels that read their results."""

from dataclasses import dataclass
from typing import Any

from trilith.dialect import kda
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, producer, users
from trilith.passes.base import Pass
from trilith.passes.dataflow import replace


@dataclass(frozen=True)
class KdaFuseInputs(Pass):
    """Folds kda.normalize, kda.gate and kda.strength into the ops that take q, k, g and beta.

    A transform that something else uses too is computed twice, which costs less than reading its result.
    """

    name = "kda-fuse-inputs"

    def run(self, module: ir.Operation) -> None:
        for op in ops_of(module, kda.Transforming):
            if op.declaration.differentiated():  # Its results would become the gradients of other values.
                continue
            if changes := _folded_norm(op) | _folded_gate(op) | _folded_strength(op):
                with ir.InsertionPoint(op), op.location:
                    fused = type(op)(**op.fields() | changes)
                for old, new in zip(op.results, fused.results, strict=True):
                    old.replace_all_uses_with(new)
                op.operation.erase()
        for kind in (kda.Normalize, kda.Gate, kda.Strength):
            for transform in ops_of(module, kind):
                if not users(transform.results[0]):
                    replace(transform)


def _folded_norm(op: kda.Transforming) -> dict[str, Any]:
    q, k = producer(op.q), producer(op.k)
    if op.normalize or not (isinstance(q, kda.Normalize) and isinstance(k, kda.Normalize)):
        return {}
    return {"q": q.x, "k": k.x, "normalize": True}


def _folded_gate(op: kda.Transforming) -> dict[str, Any]:
    if op.gate_form != "given" or not isinstance(gate := producer(op.g), kda.Gate):
        return {}
    return {name: getattr(gate, name) for name in ("g", "a_log", "dt_bias", "gate_form", "lower_bound")}


def _folded_strength(op: kda.Transforming) -> dict[str, Any]:
    if op.beta_form != "given" or not isinstance(strength := producer(op.beta), kda.Strength):
        return {}
    return {"beta": strength.beta, "beta_form": strength.beta_form}
