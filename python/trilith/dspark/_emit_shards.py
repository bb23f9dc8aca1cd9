"""The composite IR of the operators for a shared vocabulary."""

from collections.abc import Callable
from typing import Any

from trilith.dialect import dspark
from trilith.dialect.definition import Op, Value


def _nominate(
    base_logits: Value, projection_t: Value, vocab_size: int, return_logits: bool, transposed: bool = False, **rest: Any
) -> list[Value]:
    fields = {"projection": projection_t, "valid_columns": vocab_size, "vocabulary_major": transposed, **rest}
    op = dspark.Nominate(base_logits, **fields, **dspark.Nominate.result_types(base_logits))
    return [op.keys, *[op.logits] * return_logits]


def _head(embedding: Value, recurrent: bool, **rest: Any) -> list[Value]:
    head = "rnn" if recurrent else "gated"
    op = dspark.Head(embedding, head=head, **rest, **dspark.Head.result_types(embedding, head))
    return [op.latent, *[op.next_state] * recurrent]


BUILDERS: dict[str, Callable[..., Op | list[Value]]] = {"_dspark_nominate": _nominate, "_dspark_head": _head}
