"""Splits the whole KDA op into its primitives."""

from dataclasses import dataclass

from trilith.dialect import kda
from trilith.dialect.kda.base import f32
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of
from trilith.passes.base import Pass
from trilith.passes.dataflow import replace


@dataclass(frozen=True)
class KdaDecompose(Pass):
    """Rewrites kda.chunk as its input transforms, the stage that is parallel over chunks, and the serial one."""

    name = "kda-decompose"

    def run(self, module: ir.Operation) -> None:
        for op in ops_of(module, kda.Chunk):
            with ir.InsertionPoint(op), op.location:
                scan = _scan(op, _prepare(op))
            replace(op, output=scan.output, final_state=scan.final_state)


def _prepare(op: kda.Chunk) -> kda.Prepare:
    q, k, g, beta = op.q, op.k, op.g, op.beta
    if op.normalize:
        q, k = (kda.Normalize(x, x.type).result for x in (q, k))
    if op.gate_form != "given":
        g = kda.Gate(g, op.a_log, op.dt_bias, op.gate_form, op.lower_bound, kda.retyped(g, f32())).result
    if op.beta_form != "given":
        beta = kda.Strength(beta, op.beta_form, kda.retyped(beta, f32())).result
    given = {"normalize": False, "gate_form": "given", "lower_bound": 0.0, "beta_form": "given"}
    kept = {"cu_seqlens": op.cu_seqlens, "scale": op.scale, "safe_gate": op.safe_gate}
    return kda.Prepare(q, k, g, beta, **given, **kept, **kda.prepared_types(q, g))


def _scan(op: kda.Chunk, prepared: kda.Prepare) -> kda.Scan:
    fields = {name: getattr(prepared, name) for name in ("read_keys", "write_keys", "solver", "decays")}
    fields |= {"v": op.v, "cu_seqlens": op.cu_seqlens, "state_v_first": op.state_v_first}
    if op.v.type.element_type != f32():
        fields["remainder"] = prepared.remainder
    return kda.scan(op.split, prepared.queries, prepared.scores, op.initial_state, **fields)
