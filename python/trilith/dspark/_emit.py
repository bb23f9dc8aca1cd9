"""The composite IR of DSpark's operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trilith.dialect import dspark
from trilith.dialect.definition import Op, Value
from trilith.dialect.dspark.base import per_request
from trilith.dialect.dspark.scheduling import block_type
from trilith.dialect.scalars import integer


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


def _embed(token_ids: Value, token_embedding: Value) -> Op:
    return dspark.Gather(token_ids, token_embedding, dspark.Gather.result_type(token_ids, token_embedding))


def _project(latent: Value, projection_t: Value, transposed: bool = False) -> Op:
    product = latent, projection_t, transposed
    return dspark.Project(*product, dspark.Project.result_type(*product))


def _add(base_logits: Value, correction: Value, position: int, vocab_size: int | None = None) -> Op:
    columns = vocab_size or base_logits.type.shape[2]
    return dspark.Add(dspark.Slice.of(base_logits, position), correction, columns, correction.type)


def _pick(logits: Value, input_vocab_size: int = 0, **rest: Any) -> Op:
    tokens = per_request(logits, element=integer(64))
    return dspark.Pick(logits, input_vocabulary=input_vocab_size, result=tokens, **rest)


def _stack(parts: list[Value]) -> list[Value]:
    return [dspark.Stack.of(parts)]


def _confidence(hidden_states: Value, **rest: Any) -> Op:
    return dspark.Confidence(hidden_states, logits=block_type(hidden_states), **rest)


def _admission(
    kind: type[dspark.Admission], confidence_logits: Value, fixed_temperatures: Sequence[float] = (), **rest: Any
) -> Op:
    results = kind.result_types(confidence_logits)
    return kind(confidence_logits, fixed_temperatures=fixed_temperatures, calibrated=False, **results, **rest)


def _accept(draft_tokens: Value, verification_lengths: Value | None = None, **rest: Any) -> Op:
    return dspark.Accept(draft_tokens, verification_lengths, **dspark.Accept.result_types(draft_tokens), **rest)


def _verify(
    draft_tokens: Value,
    target_logits: Value,
    lengths: Value | None = None,
    vocab_size: int | None = None,
    stop_token_ids: Value | None = None,
    **rest: Any,
) -> Op:
    columns, result = vocab_size or target_logits.type.shape[2], dspark.Judge.target_type(draft_tokens)
    judge = dspark.Judge(draft_tokens, lengths, target_logits, valid_columns=columns, result=result, **rest)
    return _accept(draft_tokens, lengths, target_tokens=judge.result, stop_token_ids=stop_token_ids)


BUILDERS: dict[str, Callable[..., Op | list[Value]]] = {
    "markov_logits": _markov_logits,
    "dspark_draft": _draft,
    "dspark_embed": _embed,
    "dspark_project": _project,
    "dspark_add": _add,
    "dspark_pick": _pick,
    "dspark_stack_ids": _stack,
    "dspark_stack_rows": _stack,
    "dspark_confidence": _confidence,
    "dspark_schedule": partial(_admission, dspark.Schedule),
    "dspark_allocate": partial(_admission, dspark.Allocate),
    "dspark_accept": _accept,
    "dspark_verify": _verify,
}
