"""What happens to each token before the recurrence. All of it is computed in f32."""

from trilith.dialect.fields import WIDE, Choice, Gradient, Gradients, Result
from trilith.dialect.kda.base import BETA_FACTORS, BETAS, BIASES, GATES, LOG_RATES, QUERIES, Gating
from trilith.dialect.spec import Declaration, require


class Normalize(Declaration, name="kda.normalize"):
    """x / sqrt(sum(x * x) + 1e-6) along the last axis, rounded to the type of x."""

    x = QUERIES
    result = Result(like="x")


class _Activating(Gating):
    def check(self) -> None:
        super().check()
        require(self.gate_form != "given", "has nothing to do for a given gate")


class Gate(_Activating, name="kda.gate", torch="kda_gate", reference="forward:gate", backward="kda.gate_backward"):
    """The natural log of each channel's decay, from x = g + dt_bias and a = exp(a_log); absent, they are 0 and 1.

    The softplus form is -a * softplus(x), and the bounded form is lower_bound * sigmoid(a * x).
    """

    g, a_log, dt_bias = GATES, LOG_RATES, BIASES
    gates = Result(like="g", element=WIDE)


class GateBackward(_Activating, name="kda.gate_backward", torch="kda_gate_backward"):
    """The gradients of the operands of `kda.gate`, from that of its result."""

    g, d_gates, a_log, dt_bias = GATES, GATES, LOG_RATES, BIASES
    dg = Gradient(like="g")
    d_parameters = Gradients(of=("a_log", "dt_bias"))


class Strength(Declaration, name="kda.strength"):
    """How strongly each token writes: the sigmoid of `beta`, or twice that."""

    beta = BETAS
    beta_form = Choice(tuple(BETA_FACTORS))
    result = Result(like="beta", element=WIDE)

    def check(self) -> None:
        require(self.beta_form != "given", "has nothing to do for a given beta")
