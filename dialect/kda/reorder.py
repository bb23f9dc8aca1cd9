"""Moving tokens, with which a layer sets its padding aside."""

from trilith.dialect.fields import INTEGERS, Axis, Gradient, Result, Tensor
from trilith.dialect.kda.base import B, T
from trilith.dialect.spec import Declaration

_TOKENS = Tensor((B, T, Axis("channel count")))
_POSITIONS = Tensor((B, T), INTEGERS, indexes=T)


class Reorder(
    Declaration, name="kda.reorder", torch="kda_reorder", reference="reorder:reorder", backward="kda.reorder_backward"
):
    """y[b, t] = x[b, sources[b, t]], or zeros if there is no such token.

    No token is taken twice. `places` says where each one went, or is negative, and serves only the backward pass.
    """

    x, sources, places = _TOKENS, _POSITIONS, _POSITIONS
    y = Result(like="x")


class ReorderBackward(
    Declaration, name="kda.reorder_backward", torch="kda_reorder_backward", reference="reorder:reorder_backward"
):
    """The gradient of the operand of `kda.reorder`: that of its result, moved back."""

    d_y, places = _TOKENS, _POSITIONS
    dx = Gradient(like="d_y", of="x")
