"""The composite IR of DSpark's operators."""

from collections.abc import Callable
from typing import Any

from trilith.dialect import dspark
from trilith.dialect.definition import Op, Value


def _markov_logits(base_logits: Value, projection_t: Value, transposed: bool = False, **rest: Any) -> Op:
    result = base_logits.type
    return dspark.MarkovLogits(base_logits, projection=projection_t, vocabulary_major=transposed, result=result, **rest)


def _draft(
    base_logits: Value,
    anchor_ids: Value,
    token_embedding: Value,
    projection_t: Value,
    return_logits: bool,
    return_embeddings: bool,
    vocab_size: int | None = None,
    transposed: bool = False,
    **rest: Any,
) -> list[Value]:
    head = "vanilla"
    for name, prefix in (("gated", "gate"), ("rnn", "joint")):
        if f"{prefix}_weight" in rest:
            head, rest["head_weight"], rest["head_bias"] = (
                name,
                rest.pop(f"{prefix}_weight"),
                rest.pop(f"{prefix}_bias"),
            )
    operands = base_logits, anchor_ids, token_embedding
    attributes = {
        "head": head,
        "valid_columns": vocab_size or base_logits.type.shape[2],
        "vocabulary_major": transposed,
    }
    op = dspark.Draft(*operands, projection_t, **attributes, **dspark.Draft.result_types(*operands), **rest)
    return [op.tokens, *[op.logits] * return_logits, *[op.embeddings] * return_embeddings]


BUILDERS: dict[str, Callable[..., Op | list[Value]]] = {"markov_logits": _markov_logits, "dspark_draft": _draft}
