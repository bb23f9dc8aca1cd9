"""The confidence head, and the ops that decide how many drafts of each request are verified."""

from collections.abc import Mapping
from typing import Any

from trilith.dialect.dspark.base import (
    COUNTS,
    EMBEDDING,
    GATE_INPUTS,
    HIDDEN,
    IDS,
    INPUT_VOCABULARY,
    ONE,
    POSITIONS,
    REQUESTS,
    SINGLE_INTEGER,
    check_draft_length,
    check_together,
)
from trilith.dialect.dspark.constants import LONGEST_SCHEDULED
from trilith.dialect.fields import INTEGERS, WIDE, Axis, Factors, Field, Flag, Result, Tensor
from trilith.dialect.spec import Declaration, expect, require

_BLOCK = REQUESTS, POSITIONS
_CURVE = Axis("curve length", dynamic=True, empty_in_calls=True)
_TEMPERATURES, _FIXED_TEMPERATURES = Tensor((POSITIONS,), ("f32",), optional=True), Factors(default=())


def _check_calibration(op: Declaration) -> None:
    """Temperatures are an operand or an attribute, and 1 if neither is given."""
    fixed, length = len(op.fixed_temperatures), op.size(POSITIONS)
    require(op.temperatures is None or not fixed, "takes 'temperatures' or 'fixed_temperatures', not both")
    expect(not fixed or fixed == length, "temperatures", f"{fixed} numbers", f"one for each of {length} positions")


def _weight_shape(op: Declaration, shape: str) -> str:
    meaning = "[1, hidden width] without token_embedding" if op.token_embedding is None else "[1, hidden width + rank]"
    return f"{shape}, which is {meaning}"


class _ConfidenceHead(Declaration):
    hidden_states = Tensor((*_BLOCK, HIDDEN))
    weight = Tensor((ONE, GATE_INPUTS), summed=GATE_INPUTS, expected=_weight_shape)
    bias = Tensor((ONE,), optional=True)
    anchor_ids = IDS.or_none()
    tokens = Tensor(_BLOCK, INTEGERS, optional=True, indexes=INPUT_VOCABULARY)
    token_embedding = EMBEDDING.or_none()
    logits = Result(_BLOCK, WIDE)

    def check(self) -> None:
        check_draft_length(self, "hidden_states", 1, LONGEST_SCHEDULED)
        check_together(self, "anchor_ids", "tokens", "token_embedding")


class Confidence(
    _ConfidenceHead, name="dspark.confidence", torch="dspark_confidence", reference="scheduling:confidence"
):
    """weight . [hidden state ; embedding of the previous token] + bias, at each position."""


class ConfidenceSurvival(_ConfidenceHead, name="dspark.confidence_survival"):
    """`dspark.confidence`, and from its logits the chance that each prefix is accepted."""

    temperatures, fixed_temperatures = _TEMPERATURES, _FIXED_TEMPERATURES
    survival = Result(_BLOCK, "f32")

    def check(self) -> None:
        super().check()
        _check_calibration(self)


class Admission(Declaration):
    """Admits drafts in order of survival; of equals, the earlier request's first.

    `scores` are confidence logits. If `calibrated`, they are survivals: in [0, 1], and never rising along a request.
    """

    scores = Tensor(_BLOCK, public="confidence_logits", typical=(1.0, 2.0))
    temperatures, fixed_temperatures = _TEMPERATURES, _FIXED_TEMPERATURES
    calibrated = Flag(only="ir", default=False)
    lengths, survival = Result((REQUESTS,), "i32"), Result(_BLOCK, "f32")
    selected_count, expected_tokens = Result((ONE,), "i32"), Result((ONE,), "f32")

    def variants(self) -> Mapping[str, Field[Any]]:
        return {"scores": Tensor(_BLOCK, ("f32",))} if self.calibrated else {}

    def check(self) -> None:
        check_draft_length(self, "scores", 1, LONGEST_SCHEDULED)
        _check_calibration(self)
        tempered = self.temperatures is not None or self.fixed_temperatures
        require(not (self.calibrated and tempered), "takes no temperatures for scores that are calibrated")


class Schedule(Admission, name="dspark.schedule", torch="dspark_schedule", reference="scheduling:schedule"):
    """Admits drafts until the first that does not raise the expected throughput."""

    step_curve = Tensor((_CURVE,), ("f32",))
    expected_throughput = Result((ONE,), "f32")

    def check_call(self) -> None:
        (requests, length), found = self.shape("scores"), self.size(_CURVE)
        least = requests * (length + 1) + 1
        expected = f"at least {least}, to cover every batch of {requests} requests with {length} drafts"
        expect(found >= least, "step_curve", f"{found} entries, which is too short", expected)


class Allocate(Admission, name="dspark.allocate", torch="dspark_allocate", reference="scheduling:allocate"):
    """Admits at most `budget` drafts, and of each request at most its cap."""

    budget, caps = SINGLE_INTEGER, COUNTS
