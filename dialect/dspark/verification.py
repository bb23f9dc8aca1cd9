"""Checking drafts against the target model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trilith.dialect.dspark.base import (
    COUNTS,
    REQUESTS,
    SEED,
    TEMPERATURE,
    VALID_COLUMNS,
    VOCABULARY,
    check_columns,
    check_draft_length,
    check_needs,
    check_together,
)
from trilith.dialect.dspark.constants import LONGEST_VERIFIED
from trilith.dialect.dspark.sampling import Filtered, Seeded
from trilith.dialect.fields import INTEGERS, Axis, Field, Result, Tensor
from trilith.dialect.spec import Declaration

_DRAFTS = Axis("draft length", least=0)
_TARGETS = Axis("draft length + 1", size=lambda op: op.size(_DRAFTS) + 1)
_STOPS = Tensor((Axis("stop count", dynamic=True, least=0),), INTEGERS, optional=True)
_PACKED_LOGITS = Tensor((Axis("row count", dynamic=True, least=0), VOCABULARY))
_BOUNDS = Axis("request count + 1", dynamic=True, size=lambda op: op.size(REQUESTS) + 1)
_OFFSETS = Tensor((_BOUNDS,), INTEGERS, expected=lambda op, shape: f"{shape}, one more than the requests")


def _one_more(op: Declaration, shape: str) -> str:
    return f"{shape}, with one position more than draft_tokens"


class _Verification(Declaration):
    """Only a request's first `lengths` drafts count. Lengths are clamped to the draft length, which is the default."""

    draft_tokens, lengths = Tensor((REQUESTS, _DRAFTS), INTEGERS), COUNTS

    def check(self) -> None:
        check_draft_length(self, "draft_tokens", 0, LONGEST_VERIFIED)


class _Judging(_Verification):
    target_logits = Tensor((REQUESTS, _TARGETS, VOCABULARY), expected=_one_more)
    temperature, seed = TEMPERATURE, SEED
    draft_logits, draft_temperature = Tensor((REQUESTS, _DRAFTS, VOCABULARY), optional=True), TEMPERATURE
    valid_columns = VALID_COLUMNS

    def check(self) -> None:
        super().check()
        check_columns(self)
        check_together(self, "draft_logits", "draft_temperature")
        check_needs(self, "draft_logits", "temperature")


class _Accepting(_Verification):
    accepted_lengths, emitted_tokens = Result((REQUESTS,), "i32"), Result((REQUESTS, _TARGETS))
    emitted_lengths, waste = Result((REQUESTS,), "i32"), Result((REQUESTS,), "i32")


class Judge(Filtered, Seeded, _Judging, name="dspark.judge"):
    """The target's token at each position up to `lengths`, and -1 after it.

    With `draft_logits` that is the draft wherever rejection sampling accepts it. Otherwise it is the target's own
    choice, which a draft matches just as often as rejection sampling would accept a greedy one.

    The filters are the target's. With `cu_seqlens`, `target_logits` is a matrix in which each request has its own range
    of rows, and a position without a row has no token.
    """

    cu_seqlens = _OFFSETS.or_none()
    result = Result((REQUESTS, _TARGETS))

    def variants(self) -> Mapping[str, Field[Any]]:
        return {} if self.cu_seqlens is None else {"target_logits": _PACKED_LOGITS}


class Accept(_Accepting, name="dspark.accept", torch="dspark_accept", reference="verification:accept"):
    """Emits the leading drafts that equal the target's tokens, then one of the target's, up to a stop token."""

    lengths = replace(COUNTS, public="verification_lengths")
    target_tokens, stop_token_ids = Tensor((REQUESTS, _TARGETS), INTEGERS, expected=_one_more), _STOPS
    cu_seqlens = replace(_OFFSETS, optional=True, only="ir")  # as for `dspark.judge`


class Verify(Filtered, Seeded, _Judging, _Accepting, torch="dspark_verify", reference="verification:verify"):
    """`dspark.judge`, and `dspark.accept` of its tokens."""

    stop_token_ids = _STOPS

    def expand(self) -> Sequence[Any]:
        return list(Accept.taking(self, target_tokens=Judge.taking(self).result).results)


class VerifyPacked(Verify, torch="dspark_verify_packed", reference="verification:verify_packed"):
    """The same, with the target's rows of all requests in one matrix."""

    target_logits, cu_seqlens = _PACKED_LOGITS, _OFFSETS
