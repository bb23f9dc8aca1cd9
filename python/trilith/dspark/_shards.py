"""The operators with which ranks that share a vocabulary step through the draft loop."""

import torch
from torch import Tensor

from trilith._torch.checks import Count, Flag, Length, Rule
from trilith._torch.operator import Fields, Operator
from trilith._torch.precision import wide_type
from trilith._torch.registration import register
from trilith.dspark._operators import DRAFT, PROJECT
from trilith.dspark._reference import drafting as reference
from trilith.dspark._reference import shards as dspark_shards

_ROWS = ("request count", "rank")


def _keys_and_logits(fields: Fields) -> list[Tensor]:
    base = fields["base_logits"]
    logits = base.new_empty(base.shape[0], base.shape[2], dtype=wide_type(base))
    return [base.new_empty(base.shape[0], dtype=torch.int64), *[logits] * fields["return_logits"]]


def _latent_and_state(fields: Fields) -> list[Tensor]:
    rows = fields["embedding"]
    return [rows.new_empty(rows.shape), *[rows.new_empty(rows.shape, dtype=wide_type(rows))] * fields["recurrent"]]


NOMINATE = register(
    Operator(
        "_dspark_nominate",
        {
            "base_logits": DRAFT.parameters["base_logits"],
            **PROJECT.parameters,
            "position": Length(),
            "first_column": Length(),
            "vocab_size": Count(1),
            **{name: DRAFT.parameters[name] for name in ("temperature", "seed", "return_logits")},
        },
        result_count=lambda fields: 1 + fields["return_logits"],
        allocate=_keys_and_logits,
        reference=dspark_shards.nominate,
    )
)

HEAD = register(
    Operator(
        "_dspark_head",
        {
            "embedding": Rule(_ROWS),
            "hidden_states": Rule(("request count", "hidden width")),
            "state": Rule(_ROWS, optional=True),
            "head_weight": Rule(("head output width", "head input width")),
            "head_bias": Rule(("head output width",)),
            "recurrent": Flag(),
        },
        result_count=lambda fields: 1 + fields["recurrent"],
        allocate=_latent_and_state,
        reference=reference.head,
    )
)
