"""Splits DSpark's draft loop into its primitives."""

from dataclasses import dataclass

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, users
from trilith.passes.base import Pass
from trilith.passes.dataflow import replace


@dataclass(frozen=True)
class DsparkDecompose(Pass):
    """Unrolls dspark.draft into a gather, a product, an add and a pick for each position.

    With filters, a truncate comes before the pick.
    """

    name = "dspark-decompose"

    def run(self, module: ir.Operation) -> None:
        for op in ops_of(module, dspark.Draft):
            with ir.InsertionPoint(op), op.location:
                used = {name: parts for name, parts in _unroll(op).items() if users(getattr(op, name))}
                replace(op, **{name: dspark.Stack(parts).result for name, parts in used.items()})


def _unroll(op: dspark.Draft) -> dict[str, list[Value]]:
    """The parts of each result."""
    found: dict[str, list[Value]] = {"tokens": [], "logits": [], "embeddings": []}
    tokens, state, table = op.anchor_ids, None, op.token_embedding
    (requests, length), rank = op.tokens.type.shape, table.type.shape[1]
    # The anchors may leave open a request count that the logits state, or the reverse.
    row_type = ir.RankedTensorType.get([requests, rank], table.type.element_type)
    token_type = ir.RankedTensorType.get([requests], op.tokens.type.element_type)
    for position in range(length):
        embedding = latent = dspark.Gather(tokens, table, row_type).result
        if op.head != "vanilla":
            hidden = dspark.Slice(op.hidden_states, position).result
            head = dspark.Head.taking(op, embedding=embedding, hidden_states=hidden, state=state)
            latent, state = head.latent, head.next_state if op.head == "rnn" else None
        correction = dspark.Project.taking(op, latent=latent).result
        logits = dspark.Add(dspark.Slice(op.base_logits, position).result, correction, op.valid_columns).result
        if op.has_filters:
            logits = dspark.Truncate.taking(op, logits=logits).result
        rows = table.type.shape[0]
        tokens = dspark.Pick.taking(
            op, logits=logits, position=position, input_vocabulary=rows, result=token_type
        ).result
        for parts, part in zip(found.values(), (tokens, logits, embedding), strict=True):
            parts.append(part)
    return found
