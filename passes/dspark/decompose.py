"""Splits DSpark's draft loop into its primitives."""

from dataclasses import dataclass

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.dspark.base import per_request
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, users
from trilith.passes.base import Pass
from trilith.passes.dataflow import replace


@dataclass(frozen=True)
class DsparkDecompose(Pass):
    """Unrolls dspark.draft into a gather, a product, an add and a pick for each position."""

    name = "dspark-decompose"

    def run(self, module: ir.Operation) -> None:
        for op in ops_of(module, dspark.Draft):
            with ir.InsertionPoint(op), op.location:
                used = {name: parts for name, parts in _unroll(op).items() if users(getattr(op, name))}
                replace(op, **{name: dspark.Stack.of(parts) for name, parts in used.items()})


def _unroll(op: dspark.Draft) -> dict[str, list[Value]]:
    """The parts of each result."""
    found: dict[str, list[Value]] = {"tokens": [], "logits": [], "embeddings": []}
    tokens, state, table = op.anchor_ids, None, op.token_embedding
    row_type = dspark.Gather.result_type(op.base_logits, table)
    for position in range(op.base_logits.type.shape[1]):
        embedding = latent = dspark.Gather(tokens, table, row_type).result
        if op.head != "vanilla":
            operands = embedding, dspark.Slice.of(op.hidden_states, position), state, op.head_weight, op.head_bias
            head = dspark.Head(*operands, op.head, **dspark.Head.result_types(embedding, op.head))
            latent, state = head.latent, head.next_state if op.head == "rnn" else None
        product = latent, op.projection, op.vocabulary_major
        correction = dspark.Project(*product, dspark.Project.result_type(*product)).result
        base = dspark.Slice.of(op.base_logits, position)
        logits = dspark.Add(base, correction, op.valid_columns, correction.type).result
        tokens = dspark.Pick(
            logits, op.temperature, op.seed, op.d2t, position, table.type.shape[0], per_request(op.tokens)
        ).result
        for parts, part in zip(found.values(), (tokens, logits, embedding), strict=True):
            parts.append(part)
    return found
