"""The confidence head, and the ops that decide how many drafts of each request are verified."""

from collections.abc import Mapping
from math import inf

from trilith.dialect.composite import INDEX_TYPES, Axis, Composite, Tensor, require_type, size_of, tensor_type
from trilith.dialect.definition import Floats, Result, Value, require
from trilith.dialect.dspark.base import (
    HIDDEN,
    INPUT_VOCABULARY,
    ONE,
    POSITIONS,
    RANK,
    REQUESTS,
    Dspark,
    require_single,
    require_together,
)
from trilith.dialect.dspark_constants import LONGEST_SCHEDULED
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer

_TEMPERATURES = Tensor((POSITIONS,), ("f32",))


def _check_length(length: int) -> None:
    require(length <= LONGEST_SCHEDULED, f"takes a draft length of at most {LONGEST_SCHEDULED}, found {length}")


def _check_calibration(given: Value | None, fixed: Floats, length: int) -> None:
    """Temperatures are an operand or an attribute, and 1 if neither is given."""
    require(given is None or not fixed, "takes 'temperatures' or 'fixed_temperatures', not both")
    fits = len(fixed) in (0, length) and all(0 < each < inf for each in fixed)
    require(fits, f"'fixed_temperatures' must be {length} positive numbers or none, found {list(fixed)}")


def block_type(like: Value) -> ir.Type:
    """An f32 for each request and position."""
    return tensor_type([size_of(like, 0), like.type.shape[1]], ir.F32Type.get())


class ConfidenceHead(Composite):
    hidden_states: Value
    weight: Value
    bias: Value | None
    anchor_ids: Value | None
    tokens: Value | None
    token_embedding: Value | None

    def signature(self) -> Mapping[str, Tensor]:
        return {
            "hidden_states": Tensor((REQUESTS, POSITIONS, HIDDEN)),
            "weight": Tensor((ONE, Axis("feature count"))),
            "bias": Tensor((ONE,)),
            "anchor_ids": Tensor((REQUESTS,), INDEX_TYPES),
            "tokens": Tensor((REQUESTS, POSITIONS), INDEX_TYPES),
            "token_embedding": Tensor((INPUT_VOCABULARY, RANK)),
            "temperatures": _TEMPERATURES,
        }

    def check(self) -> None:
        super().check()
        require_together(anchor_ids=self.anchor_ids, tokens=self.tokens, token_embedding=self.token_embedding)
        _, length, hidden = self.hidden_states.type.shape
        _check_length(length)
        expected = [1, hidden + (0 if self.token_embedding is None else self.token_embedding.type.shape[1])]
        require(self.weight.type.shape == expected, f"'weight' must be {expected}, found {self.weight.type}")
        require_type(self.logits, "logits", block_type(self.hidden_states))


class Confidence(ConfidenceHead, dialect=Dspark, name="confidence", pure=True):
    """weight . [hidden state ; embedding of the previous token] + bias, at each position."""

    logits: Result


class ConfidenceSurvival(ConfidenceHead, dialect=Dspark, name="confidence_survival", pure=True):
    """`dspark.confidence`, and from its logits the chance that each prefix is accepted."""

    temperatures: Value | None
    fixed_temperatures: Floats
    logits: Result
    survival: Result

    def check(self) -> None:
        super().check()
        _check_calibration(self.temperatures, self.fixed_temperatures, self.hidden_states.type.shape[1])
        require_type(self.survival, "survival", self.logits.type)


class Admission(Composite):
    """Admits drafts in order of survival; of equals, the earlier request's first.

    `scores` are confidence logits. If `calibrated`, they are survivals: in [0, 1], and never rising along a request.
    """

    scores: Value
    temperatures: Value | None
    fixed_temperatures: Floats
    calibrated: bool
    lengths: Result
    survival: Result
    selected_count: Result
    expected_tokens: Result

    @classmethod
    def result_types(cls, scores: Value) -> dict[str, ir.Type]:
        return {
            "lengths": tensor_type([size_of(scores, 0)], integer(32)),
            "survival": block_type(scores),
            "selected_count": tensor_type([1], integer(32)),
            "expected_tokens": tensor_type([1], ir.F32Type.get()),
        }

    def signature(self) -> Mapping[str, Tensor]:
        return {
            "scores": Tensor((REQUESTS, POSITIONS), ("f32",)) if self.calibrated else Tensor((REQUESTS, POSITIONS)),
            "temperatures": _TEMPERATURES,
            "step_curve": Tensor((Axis("curve length", dynamic=True),), ("f32",)),
            "budget": Tensor((ONE,), INDEX_TYPES),
            "caps": Tensor((REQUESTS,), INDEX_TYPES),
        }

    def check(self) -> None:
        super().check()
        _check_length(self.scores.type.shape[1])
        _check_calibration(self.temperatures, self.fixed_temperatures, self.scores.type.shape[1])
        tempered = self.temperatures is not None or self.fixed_temperatures
        require(not (self.calibrated and tempered), "takes no temperatures for scores that are calibrated")
        for name, expected in self.result_types(self.scores).items():
            require_type(getattr(self, name), name, expected)


class Schedule(Admission, dialect=Dspark, name="schedule", pure=True):
    """Admits drafts until the first that does not raise the expected throughput."""

    step_curve: Value
    expected_throughput: Result

    @classmethod
    def result_types(cls, scores: Value) -> dict[str, ir.Type]:
        return super().result_types(scores) | {"expected_throughput": tensor_type([1], ir.F32Type.get())}


class Allocate(Admission, dialect=Dspark, name="allocate", pure=True):
    """Admits at most `budget` drafts, and of each request at most its cap."""

    budget: Value
    caps: Value | None

    def check(self) -> None:
        super().check()
        require_single(self.budget, "budget")
