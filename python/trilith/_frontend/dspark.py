"""DSpark's operators."""

import torch
from torch import Tensor

from trilith._frontend import dspark_checks as checks
from trilith._frontend.checks import INTEGERS, Count, Flag, Parameter, Rule
from trilith._frontend.operator import Fields, Operator
from trilith._frontend.registration import register
from trilith._reference import dspark as reference
from trilith._reference.precision import wide_type

_REQUESTS = ("request count",)
_BLOCK = (*_REQUESTS, "draft length")
_FLOAT32 = (torch.float32,)
_WEIGHTS: dict[str, Parameter] = {
    "token_embedding": Rule(("input vocabulary size", "rank"), shares_dtype=True),
    "projection_t": Rule(("rank", "vocabulary size"), shares_dtype=True, either_order=True),
}
_TEMPERATURE = Rule(_REQUESTS, _FLOAT32, optional=True)
_SEED = Rule(("1",), INTEGERS, optional=True)


def _draft_results(fields: Fields) -> list[Tensor]:
    base = fields["base_logits"]
    results = [fields["anchor_ids"].new_empty(base.shape[:2])]
    if fields["return_logits"]:
        results.append(base.new_empty(base.shape, dtype=wide_type(base)))
    if fields["return_embeddings"]:
        results.append(base.new_empty(*base.shape[:2], fields["token_embedding"].shape[1]))
    return results


MARKOV_LOGITS = register(
    Operator(
        "markov_logits",
        {
            "base_logits": Rule(("request count", "vocabulary size")),
            "previous_token_ids": Rule(("request count",), INTEGERS),
            **_WEIGHTS,
        },
        result_count=1,
        allocate=lambda fields: fields["base_logits"].new_empty(fields["base_logits"].shape),
        reference=reference.markov_logits,
    )
)

DRAFT = register(
    Operator(
        "dspark_draft",
        {
            "base_logits": Rule((*_BLOCK, "vocabulary size")),
            "anchor_ids": Rule(_REQUESTS, INTEGERS),
            **_WEIGHTS,
            "temperature": _TEMPERATURE,
            "seed": _SEED,
            "d2t": Rule(("vocabulary size",), INTEGERS, optional=True),
            "vocab_size": Count(1, optional=True),
            "hidden_states": Rule((*_BLOCK, "hidden width"), shares_dtype=True, optional=True),
            "gate_weight": Rule(("rank", "hidden width + rank"), shares_dtype=True, optional=True),
            "gate_bias": Rule(("rank",), shares_dtype=True, optional=True),
            "joint_weight": Rule(("3 * rank", "2 * rank + hidden width"), shares_dtype=True, optional=True),
            "joint_bias": Rule(("3 * rank",), shares_dtype=True, optional=True),
            "return_logits": Flag(),
            "return_embeddings": Flag(),
        },
        result_count=lambda fields: 1 + fields["return_logits"] + fields["return_embeddings"],
        allocate=_draft_results,
        reference=reference.draft,
        check_sizes=checks.check_draft,
    )
)
