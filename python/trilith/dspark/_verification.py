"""Checking drafts against the target model."""

from typing import NamedTuple

from torch import Tensor

from trilith._torch.calls import call
from trilith._torch.checks import mismatch
from trilith.dspark import _arguments as arguments
from trilith.dspark import _operators as operators
from trilith.dspark import _origin as origin
from trilith.dspark._drafting import DraftResult


class VerificationResult(NamedTuple):
    accepted_lengths: Tensor  # [requests], int32
    emitted_tokens: Tensor  # [requests, length + 1]: the accepted drafts, one token of the target's, and then -1
    emitted_lengths: Tensor  # [requests], int32
    verification_waste: Tensor  # [requests], int32: the drafts that were verified and not accepted


def verify(
    draft_tokens: DraftResult | Tensor,
    target_logits: Tensor,
    lengths: Tensor | None = None,
    *,
    temperature: float | Tensor = 0.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    filter_order: str = "top_k_first",
    draft_logits: Tensor | None = None,
    draft_temperature: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    positions: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    vocab_size: int | None = None,
    stop_token_ids: Tensor | None = None,
) -> VerificationResult:
    """Accepts leading drafts and adds one token, so that what is emitted follows the target's distribution.

    Args:
        draft_tokens: the result of `draft`, which brings its logits and its temperature. Or else tokens alone,
            [requests, length], of which a negative one is never accepted.
        target_logits: [requests, length + 1, vocabulary]. Row k judges draft k. With `cu_seqlens`, [rows, vocabulary].
        lengths: [requests], how many drafts the target has checked; by default all. Later rows are not read.
        temperature: the target's: a number, or float32 [requests]. Below 1e-5 a request is greedy.
        top_k: the target's, as are `top_p`, `min_p` and `filter_order`. They need not be those of the draft.
        top_p: as for `draft`.
        min_p: as for `draft`.
        filter_order: as for `draft`.
        draft_logits: [requests, length, vocabulary], as `draft` returned them, for rejection sampling. Without them a
            draft is accepted with the target's probability of it, which is the best there is for greedy drafts.
        draft_temperature: the one given to `draft`. The tensors that it returned know this. For copies of them, and
            for drafts from elsewhere, the default is `temperature`.
        seed: as for `draft`. The two may share one, since they draw different numbers from it.
        positions: as for `draft`.
        cu_seqlens: [requests + 1] integers, where each request's rows of packed `target_logits` start. One draft
            fewer than its rows is verified, at most, and a request with no rows emits nothing.
        vocab_size: how many columns are real, if the vocabulary is padded.
        stop_token_ids: a vector of the tokens after which nothing is emitted.
    """
    is_block = isinstance(draft_tokens, DraftResult)
    if isinstance(draft_tokens, DraftResult):
        draft_logits = draft_tokens.logits if draft_logits is None else draft_logits
        draft_tokens = draft_tokens.tokens
    if draft_temperature is None:
        draft_temperature = origin.temperature_of(draft_tokens, draft_logits)
    temperatures = drafted_at = arguments.temperature("temperature", temperature, "draft_tokens", draft_tokens)
    if draft_temperature is not None:
        drafted_at = arguments.temperature("draft_temperature", draft_temperature, "draft_tokens", draft_tokens)
    if temperatures is None or drafted_at is None or draft_logits is None:
        draft_logits = drafted_at = None
    elif is_block and draft_temperature is None:
        raise ValueError(mismatch("draft_temperature", None, "the draft's, which a copy of its result lacks"))
    elif origin.is_pruned(draft_logits):
        raise ValueError(mismatch("draft_logits", "those of a pruned draft", "them scattered to the target's columns"))
    seed, seeds, positions = arguments.noise(seed, positions, temperatures)
    by_request = seeds, positions, *arguments.filters(top_k, top_p, min_p, temperatures)
    operands = draft_tokens, lengths, target_logits, temperatures, seed, draft_logits, drafted_at, *by_request
    operator, packing = (operators.VERIFY, ()) if cu_seqlens is None else (operators.VERIFY_PACKED, (cu_seqlens,))
    return VerificationResult(*call(operator, *operands, stop_token_ids, *packing, vocab_size, filter_order))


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
