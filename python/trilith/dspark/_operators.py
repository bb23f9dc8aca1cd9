"""DSpark's operators."""

from dataclasses import replace

import torch
from torch import Tensor

from trilith._torch.checks import INTEGERS, Count, Factors, Flag, Parameter, Rule
from trilith._torch.operator import Fields, Operator
from trilith._torch.precision import wide_type
from trilith._torch.registration import register
from trilith.dspark import _checks as checks
from trilith.dspark._reference import drafting as reference
from trilith.dspark._reference import scheduling as dspark_scheduling
from trilith.dspark._reference import verification as dspark_verification

_REQUESTS = ("request count",)
_BLOCK = (*_REQUESTS, "draft length")
_FLOAT32 = (torch.float32,)
_WEIGHTS: dict[str, Parameter] = {
    "token_embedding": Rule(("input vocabulary size", "rank"), shares_dtype=True),
    "projection_t": Rule(("rank", "vocabulary size"), shares_dtype=True, either_order=True),
}
_TEMPERATURE = Rule(_REQUESTS, _FLOAT32, optional=True)
_CALIBRATION: dict[str, Parameter] = {
    "temperatures": Rule(("draft length",), _FLOAT32, optional=True),
    "fixed_temperatures": Factors(),
}
_STOPS = Rule(("stop count",), INTEGERS, optional=True)
_SEED = Rule(("1",), INTEGERS, optional=True)


def _draft_results(fields: Fields) -> list[Tensor]:
    base = fields["base_logits"]
    results = [fields["anchor_ids"].new_empty(base.shape[:2])]
    if fields["return_logits"]:
        results.append(base.new_empty(base.shape, dtype=wide_type(base)))
    if fields["return_embeddings"]:
        results.append(base.new_empty(*base.shape[:2], fields["token_embedding"].shape[1]))
    return results


def _stacked(fields: Fields) -> Tensor:
    first: Tensor = fields["parts"][0]
    return first.new_empty(first.shape[0], len(fields["parts"]), *first.shape[1:])


def _allocation(fields: Fields) -> tuple[Tensor, ...]:
    logits = fields["confidence_logits"]
    shapes = logits.shape[:1], logits.shape, (1,), (1,)
    return tuple(
        logits.new_empty(shape, dtype=dtype)
        for shape, dtype in zip(shapes, (torch.int32, torch.float32) * 2, strict=True)
    )


def _verdict(fields: Fields) -> tuple[Tensor, ...]:
    drafts = fields["draft_tokens"]
    accepted, emitted, waste = (drafts.new_empty(drafts.shape[0], dtype=torch.int32) for _ in range(3))
    return accepted, drafts.new_empty(drafts.shape[0], drafts.shape[1] + 1), emitted, waste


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

EMBED = register(
    Operator(
        "dspark_embed",
        {"token_ids": Rule(_REQUESTS, INTEGERS), "token_embedding": Rule(("input vocabulary size", "rank"))},
        result_count=1,
        allocate=lambda fields: (table := fields["token_embedding"]).new_empty(
            fields["token_ids"].shape[0], table.shape[1]
        ),
        reference=lambda token_ids, token_embedding: reference.rows_of(token_embedding, token_ids),
    )
)

PROJECT = register(
    Operator(
        "dspark_project",
        {"latent": Rule((*_REQUESTS, "rank")), "projection_t": _WEIGHTS["projection_t"]},
        result_count=1,
        allocate=lambda fields: (latent := fields["latent"]).new_empty(
            latent.shape[0], fields["projection_t"].shape[1], dtype=wide_type(latent)
        ),
        reference=reference.project,
        check_sizes=checks.check_project,
    )
)

ADD = register(
    Operator(
        "dspark_add",
        {
            "base_logits": Rule((*_BLOCK, "vocabulary size")),
            "correction": Rule((*_REQUESTS, "vocabulary size")),
            "position": Count(0),
            "vocab_size": Count(1, optional=True),
        },
        result_count=1,
        allocate=lambda fields: fields["correction"].new_empty(fields["correction"].shape),
        reference=reference.add,
        check_sizes=checks.check_add,
    )
)

PICK = register(
    Operator(
        "dspark_pick",
        {
            "logits": Rule((*_REQUESTS, "vocabulary size")),
            "position": Count(0),
            "temperature": _TEMPERATURE,
            "seed": _SEED,
            "d2t": Rule(("vocabulary size",), INTEGERS, optional=True),
            "input_vocab_size": Count(1, optional=True),
        },
        result_count=1,
        allocate=lambda fields: fields["logits"].new_empty(fields["logits"].shape[0], dtype=torch.int64),
        reference=reference.pick,
        check_sizes=checks.check_pick,
    )
)

STACK_IDS = register(
    Operator(
        "dspark_stack_ids",
        {"parts": Rule(_REQUESTS, INTEGERS, many=True)},
        result_count=1,
        allocate=_stacked,
        reference=lambda parts: torch.stack(parts, 1),
        check_sizes=checks.check_stack,
    )
)
STACK_ROWS = register(
    replace(STACK_IDS, name="dspark_stack_rows", parameters={"parts": Rule((*_REQUESTS, "width"), many=True)})
)

CONFIDENCE = register(
    Operator(
        "dspark_confidence",
        {
            "hidden_states": Rule((*_BLOCK, "hidden width")),
            "weight": Rule(("1", "hidden width + rank")),
            "bias": Rule(("1",), optional=True),
            "anchor_ids": Rule(_REQUESTS, INTEGERS, optional=True),
            "tokens": Rule(_BLOCK, INTEGERS, optional=True),
            "token_embedding": Rule(("input vocabulary size", "rank"), optional=True),
        },
        result_count=1,
        allocate=lambda fields: (states := fields["hidden_states"]).new_empty(
            states.shape[:2], dtype=wide_type(states)
        ),
        reference=dspark_scheduling.confidence,
        check_sizes=checks.check_confidence,
    )
)

SCHEDULE = register(
    Operator(
        "dspark_schedule",
        {"confidence_logits": Rule(_BLOCK), "step_curve": Rule(("curve length",), _FLOAT32), **_CALIBRATION},
        result_count=5,
        allocate=lambda fields: (*_allocation(fields), fields["step_curve"].new_empty(1)),
        reference=dspark_scheduling.schedule,
        check_sizes=checks.check_schedule,
    )
)

ALLOCATE = register(
    Operator(
        "dspark_allocate",
        {
            "confidence_logits": Rule(_BLOCK),
            "budget": Rule(("1",), INTEGERS),
            **_CALIBRATION,
            "caps": Rule(_REQUESTS, INTEGERS, optional=True),
        },
        result_count=4,
        allocate=_allocation,
        reference=dspark_scheduling.allocate,
        check_sizes=checks.check_allocate,
    )
)

ACCEPT = register(
    Operator(
        "dspark_accept",
        {
            "draft_tokens": Rule(_BLOCK, INTEGERS),
            "target_tokens": Rule((*_REQUESTS, "draft length + 1"), INTEGERS),
            "verification_lengths": Rule(_REQUESTS, INTEGERS, optional=True),
            "stop_token_ids": _STOPS,
        },
        result_count=4,
        allocate=_verdict,
        reference=dspark_verification.accept,
        check_sizes=checks.check_accept,
    )
)

VERIFY = register(
    Operator(
        "dspark_verify",
        {
            "draft_tokens": Rule(_BLOCK, INTEGERS),
            "target_logits": Rule((*_REQUESTS, "draft length + 1", "vocabulary size")),
            "lengths": Rule(_REQUESTS, INTEGERS, optional=True),
            "temperature": _TEMPERATURE,
            "seed": _SEED,
            "draft_logits": Rule((*_BLOCK, "vocabulary size"), optional=True),
            "draft_temperature": _TEMPERATURE,
            "vocab_size": Count(1, optional=True),
            "stop_token_ids": _STOPS,
        },
        result_count=4,
        allocate=_verdict,
        reference=dspark_verification.verify,
        check_sizes=checks.check_verify,
    )
)
