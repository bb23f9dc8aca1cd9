"""What lies between the ops of a decoding step. Their kernels are elementwise, so `tile-fuse` leaves none of them."""

from collections.abc import Mapping
from math import prod
from typing import Any

from trilith.dialect.fields import Axis, Count, Field, Result, Shape, Tensor, Updated
from trilith.dialect.kda.base import B, T
from trilith.dialect.kda.convolution import CHANNELS
from trilith.dialect.spec import Declaration, require

_TOKENS = Tensor((B, T, CHANNELS))
_VALUE_CHANNELS = Axis("value channel count")


class Reshape(Declaration, name="kda.reshape"):
    """The same elements in row-major order. The result has a dynamic size, just one, if `x` has any."""

    x = Tensor(())
    result = Result(like="x", free="shape")

    @classmethod
    def to(cls, x: Any, shape: Shape) -> Any:
        """Builds one, and gives its result."""
        return cls(x, result=shape).result

    def variants(self) -> Mapping[str, Field[Any]]:
        return {"x": Tensor(tuple(Axis(f"axis-{n} size", dynamic=True, least=0) for n in range(len(self.shape("x")))))}

    def check(self) -> None:
        old, new = self.shape("x"), self.shape("result")
        counts = [prod(size for size in shape if size is not None) for shape in (old, new)]
        fits = new.count(None) == 1 and counts[1] > 0 if None in old else None not in new and counts[0] == counts[1]
        require(fits and old and new, f"cannot give {self.shape_text('result')} for {self.shape_text('x')}")


class SliceChannels(Declaration, name="kda.slice_channels"):
    """x[:, :, first : first + count]"""

    x = _TOKENS
    first, count = Count(0), Count(1)
    result = Result((B, T, Axis("slice length", size=lambda op: op.count)), like="x")

    def check(self) -> None:
        stop, channels = self.first + self.count, self.size(CHANNELS)
        require(stop <= channels, f"needs {stop} channels, found {channels}")


class JoinChannels(Declaration, name="kda.join_channels"):
    """The channels of q, then those of k, and then those of v."""

    q, k, v = _TOKENS, Tensor(_TOKENS.axes, like="q"), Tensor((B, T, _VALUE_CHANNELS), like="q")
    result = Result((B, T, Axis("joined length", size=lambda op: 2 * op.size(CHANNELS) + op.size(_VALUE_CHANNELS))))


class Silu(Declaration, name="kda.silu"):
    """x * sigmoid(x), computed in f32."""

    x = _TOKENS
    result = Result(like="x")


class Overwrite(Declaration, name="kda.overwrite"):
    """`out` with the elements of `x`."""

    x, out = _TOKENS, Tensor(_TOKENS.axes, like="x")
    result = Updated(like="out")
