"""DSpark's operators."""

from trilith._frontend.checks import INTEGERS, Rule
from trilith._frontend.operator import Operator
from trilith._frontend.registration import register
from trilith._reference import dspark as reference

MARKOV_LOGITS = register(
    Operator(
        "markov_logits",
        {
            "base_logits": Rule(("request count", "vocabulary size")),
            "previous_token_ids": Rule(("request count",), INTEGERS),
            "token_embedding": Rule(("input vocabulary size", "rank"), shares_dtype=True),
            "projection_t": Rule(("rank", "vocabulary size"), shares_dtype=True, either_order=True),
        },
        result_count=1,
        allocate=lambda fields: fields["base_logits"].new_empty(fields["base_logits"].shape),
        reference=reference.markov_logits,
    )
)
