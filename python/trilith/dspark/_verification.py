"""Checking drafts against the target model."""

from typing import NamedTuple

from torch import Tensor

from trilith._torch.calls import call
from trilith.dspark import _arguments as arguments
from trilith.dspark import _operators as operators


class VerificationResult(NamedTuple):
    accepted_lengths: Tensor  # [requests], int32
    emitted_tokens: Tensor  # [requests, length + 1]: the accepted drafts, one token of the target's, and then -1
    emitted_lengths: Tensor  # [requests], int32
    verification_waste: Tensor  # [requests], int32: the drafts that were verified and not accepted


def verify(
    draft_tokens: Tensor,
    target_logits: Tensor,
    lengths: Tensor | None = None,
    *,
    temperature: float | Tensor = 0.0,
    draft_logits: Tensor | None = None,
    draft_temperature: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    vocab_size: int | None = None,
    stop_token_ids: Tensor | None = None,
) -> VerificationResult:
    """Accepts leading drafts and adds one token, so that what is emitted follows the target's distribution.

    Args:
        draft_tokens: [requests, length]. A negative id is never accepted.
        target_logits: [requests, length + 1, vocabulary]. Row k judges draft k.
        lengths: [requests], how many drafts the target has checked; by default all. Later rows are not read.
        temperature: the target's: a number, or float32 [requests]. Below 1e-5 a request is greedy.
        draft_logits: [requests, length, vocabulary], as `draft` returned them, for rejection sampling. Without them a
            draft is accepted with the target's probability of it, which is the best there is for greedy drafts.
        draft_temperature: the one given to `draft`; by default `temperature`.
        seed: as for `draft`. The two may share one, since they draw different numbers from it.
        vocab_size: how many columns are real, if the vocabulary is padded.
        stop_token_ids: a vector of the tokens after which nothing is emitted.
    """
    temperatures = drafted_at = arguments.temperature("temperature", temperature, "target_logits", target_logits)
    if draft_temperature is not None:
        drafted_at = arguments.temperature("draft_temperature", draft_temperature, "target_logits", target_logits)
    if temperatures is None or drafted_at is None or draft_logits is None:
        draft_logits = drafted_at = None
    sampling = temperatures, arguments.seed(seed, temperatures), draft_logits, drafted_at
    return VerificationResult(
        *call(operators.VERIFY, draft_tokens, lengths, target_logits, *sampling, stop_token_ids, vocab_size)
    )


def verify_speculative(
    draft_tokens: Tensor,
    target_tokens: Tensor,
    verification_lengths: Tensor | None = None,
    *,
    stop_token_ids: Tensor | None = None,
) -> VerificationResult:
    """`verify` for a target that has picked its own tokens, which are [requests, length + 1]."""
    return VerificationResult(
        *call(operators.ACCEPT, draft_tokens, verification_lengths, target_tokens, stop_token_ids)
    )
