"""What happens to each token before the recurrence. All of it is computed in f32."""

from collections.abc import Mapping

from trilith.dialect.composite import Composite, Tensor, require_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.kda.base import OPERANDS, Kda, f32, require_beta_form, require_gate
from trilith.dialect.mlir import ir

NORM_EPSILON = 1e-6


def retyped(value: Value, element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(value.type.shape, element)


class Normalize(Composite, dialect=Kda, name="normalize", pure=True):
    """x / sqrt(sum(x * x) + 1e-6) along the last axis, rounded to the type of x."""

    x: Value
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return {"x": OPERANDS["q"]}

    def check(self) -> None:
        super().check()
        require_type(self.result, "result", self.x.type)


class Gate(Composite, dialect=Kda, name="gate", pure=True):
    """The natural log of each channel's decay, from x = g + dt_bias and a = exp(a_log); absent, they are 0 and 1.

    The softplus form is -a * softplus(x), and the bounded form is lower_bound * sigmoid(a * x).
    """

    g: Value
    a_log: Value | None
    dt_bias: Value | None
    gate_form: str
    lower_bound: float
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return OPERANDS

    def check(self) -> None:
        super().check()
        require_gate(self)
        require(self.gate_form != "given", "has nothing to do for a given gate")
        require_type(self.result, "result", retyped(self.g, f32()))


class Strength(Composite, dialect=Kda, name="strength", pure=True):
    """How strongly each token writes: the sigmoid of `beta`, or twice that."""

    beta: Value
    beta_form: str
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return OPERANDS

    def check(self) -> None:
        super().check()
        require_beta_form(self.beta_form)
        require(self.beta_form != "given", "has nothing to do for a given beta")
        require_type(self.result, "result", retyped(self.beta, f32()))
