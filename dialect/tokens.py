"""The `tokens` dialect: how the layers of every family set their padding aside."""

from trilith.dialect.fields import INTEGERS, Axis, Gradient, Result, Tensor
from trilith.dialect.spec import Declaration

_ROWS = Axis("batch", dynamic=True, least=0), Axis("query length", dynamic=True, least=0)
_TOKENS, _PLACES = Tensor((*_ROWS, Axis("width"))), Tensor(_ROWS, INTEGERS)
_REFERENCES = "trilith._driver.padding"


class Move(
    Declaration,
    name="tokens.move",
    torch="move_tokens",
    reference=f"{_REFERENCES}:move",
    backward="tokens.move_backward",
):
    """Token t of each sequence becomes its token `sources[t]`, or zeros if that is -1.

    `destinations` must be the inverse: where each token goes, or -1 if it is dropped.
    """

    x, sources, destinations = _TOKENS, _PLACES, _PLACES
    moved = Result(like="x")


class MoveBackward(
    Declaration, name="tokens.move_backward", torch="move_tokens_backward", reference=f"{_REFERENCES}:move_back"
):
    """The gradient of the operand of `tokens.move`: that of its result, moved back."""

    d_moved, destinations = _TOKENS, _PLACES
    dx = Gradient(like="d_moved", of="x")
