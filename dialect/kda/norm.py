"""The gated norm that follows the recurrence in a layer. All of it is computed in f32."""

from trilith.dialect.fields import WIDE, Axis, Choice, Flag, Gradient, Gradients, Number, Result, Tensor
from trilith.dialect.kda.base import HV, ROWS, V
from trilith.dialect.spec import Declaration, expect

MOST_NORM_WIDTH = 16384

_ROWS = Tensor((*ROWS, V), strided="aligned")


class NormGating(Declaration):
    """An op on the operands of `kda.gated_norm`."""

    x, g = _ROWS, _ROWS.or_none()
    weight = Tensor((V,), optional=True, typical=(1, 0.25))
    bias = Tensor((V,), optional=True)
    g_bias = Tensor(
        (Axis("bias length", size=lambda op: op.size(HV) * op.size(V)),),
        optional=True,
        expected=lambda op, shape: f"{shape}, with {op.size(V)} channels for each of {op.size(HV)} heads",
    )
    residual = _ROWS.or_none()
    activation = Choice(("silu", "sigmoid"), default="silu")
    eps = Number(default=1e-6)

    def check(self) -> None:
        width = self.size(V)
        expect(width <= MOST_NORM_WIDTH, "x", f"width {width}", f"at most {MOST_NORM_WIDTH}")
        expect(self.eps >= 0, "eps", self.eps, "0 or more")
        expect(self.g is not None or self.g_bias is None, "g", None, "a gate, since g_bias is given")


def _summed_element(op: Declaration) -> str | tuple[str, ...]:
    if op.residual is not None:
        return op.element("residual")
    return WIDE if op.residual_in_fp32 else op.element("x")


class GatedNorm(
    NormGating,
    name="kda.gated_norm",
    torch="kda_gated_norm",
    reference="norm:gated_norm",
    backward="kda.gated_norm_backward",
):
    """Normalizes each row and gates it. An operand that is absent changes nothing.

        summed = x + residual
        y      = (summed / sqrt(mean(summed^2) + eps) * weight + bias) * activation(g + g_bias)

    `summed` has the type of `residual`, or without one that of `x`, or f32 if `residual_in_fp32`.
    """

    prenorm = Flag(default=False, only="call")
    residual_in_fp32 = Flag(default=False)
    y = Result(like="x")
    summed = Result(like="x", element=_summed_element, when="prenorm")


class GatedNormBackward(NormGating, name="kda.gated_norm_backward", torch="kda_gated_norm_backward"):
    """The gradients of the operands of `kda.gated_norm`, from those of its results."""

    d_y, d_summed = _ROWS, _ROWS.or_none()
    residual_in_fp32 = Flag(default=False)
    dx = Gradient(like="x")
    d_rows = Gradients(of=("g", "residual"))
    d_parameters = Gradients(of=("weight", "bias", "g_bias"))
