"""Checking drafts against the target model."""

from collections.abc import Mapping

from trilith.dialect.composite import INDEX_TYPES, Axis, Composite, Tensor, require_type, size_of, tensor_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.dspark.base import (
    ONE,
    REQUESTS,
    VOCABULARY,
    Dspark,
    require_single,
    require_together,
    require_valid_columns,
)
from trilith.dialect.dspark_constants import LONGEST_VERIFIED
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer

_DRAFTS, _TARGETS = Axis("draft length", least=0), Axis("target length")


class Verification(Composite):
    """Only a request's first `lengths` drafts count. Lengths are clamped to the draft length, which is the default."""

    draft_tokens: Value
    lengths: Value | None

    @staticmethod
    def target_type(draft_tokens: Value) -> ir.Type:
        return tensor_type([size_of(draft_tokens, 0), draft_tokens.type.shape[1] + 1], draft_tokens.type.element_type)

    def signature(self) -> Mapping[str, Tensor]:
        return {
            "draft_tokens": Tensor((REQUESTS, _DRAFTS), INDEX_TYPES),
            "lengths": Tensor((REQUESTS,), INDEX_TYPES),
            "target_logits": Tensor((REQUESTS, _TARGETS, VOCABULARY)),
            "draft_logits": Tensor((REQUESTS, _DRAFTS, VOCABULARY)),
            "temperature": Tensor((REQUESTS,), ("f32",)),
            "draft_temperature": Tensor((REQUESTS,), ("f32",)),
            "seed": Tensor((ONE,), INDEX_TYPES),
            "target_tokens": Tensor((REQUESTS, _TARGETS), INDEX_TYPES),
            "stop_token_ids": Tensor((Axis("stop count", dynamic=True, least=0),), INDEX_TYPES),
        }

    def check(self) -> None:
        super().check()
        drafts, targets = self.draft_tokens.type.shape[1], self.static_size(_TARGETS)
        require(drafts <= LONGEST_VERIFIED, f"takes a draft length of at most {LONGEST_VERIFIED}, found {drafts}")
        require(targets == drafts + 1, f"needs a target length of {drafts + 1}, found {targets}")


class Judge(Verification, dialect=Dspark, name="judge", pure=True):
    """The target's token at each position up to `lengths`, and -1 after it.

    With `draft_logits` that is the draft wherever rejection sampling accepts it. Otherwise it is the target's own
    choice, which a draft matches just as often as rejection sampling would accept a greedy one.
    """

    target_logits: Value
    temperature: Value | None
    seed: Value | None
    draft_logits: Value | None
    draft_temperature: Value | None
    valid_columns: int
    result: Result

    def check(self) -> None:
        super().check()
        require_together(temperature=self.temperature, seed=self.seed)
        require_together(draft_logits=self.draft_logits, draft_temperature=self.draft_temperature)
        require(self.draft_logits is None or self.seed is not None, "needs a 'temperature' to use 'draft_logits'")
        require_single(self.seed, "seed")
        require_valid_columns(self.valid_columns, self.target_logits.type.shape[2])
        require_type(self.result, "result", self.target_type(self.draft_tokens))


class Accept(Verification, dialect=Dspark, name="accept", pure=True):
    """Emits the leading drafts that equal the target's tokens, then one of the target's, up to a stop token."""

    target_tokens: Value
    stop_token_ids: Value | None
    accepted_lengths: Result
    emitted_tokens: Result
    emitted_lengths: Result
    waste: Result

    @classmethod
    def result_types(cls, draft_tokens: Value) -> dict[str, ir.Type]:
        counts = dict.fromkeys(
            ("accepted_lengths", "emitted_lengths", "waste"), tensor_type([size_of(draft_tokens, 0)], integer(32))
        )
        return counts | {"emitted_tokens": cls.target_type(draft_tokens)}

    def check(self) -> None:
        super().check()
        for name, expected in self.result_types(self.draft_tokens).items():
            require_type(getattr(self, name), name, expected)
