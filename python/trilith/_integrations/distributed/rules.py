"""How an op may be split, by the names of its axes. Each family has its `SHARDINGS` in its `_sharding.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from trilith._integrations.distributed.line import Line
from trilith._torch.operator import Fields, Operator

Axes: TypeAlias = tuple[str, ...]
Across: TypeAlias = Callable[[Operator, Fields, Line], Sequence[Tensor]]


@dataclass(frozen=True)
class Split:
    """Axes that are cut together. Every rank gets the whole of a tensor that has none of them."""

    name: str
    axes: Axes

    def axis_in(self, axes: Axes) -> int | None:
        return next((number for number, axis in enumerate(axes) if axis in self.axes), None)


# Not an Enum, whose methods torch 2.11 cannot trace.
BATCH = Split("batch", ("batch", "request count"))
TOKENS = Split("tokens", ("query length",))
HEADS = Split("heads", ("head count", "query head count", "key head count", "value head count", "bias length"))


@dataclass(frozen=True)
class Sharding:
    free: tuple[Split, ...] = (BATCH, HEADS)  # the parts do not depend on each other
    shared: Split | None = None  # they do, and `across` takes the place of the op
    across: Across | None = None
    whole: tuple[str, ...] = ()  # parameters that every rank needs whole, whatever their axes

    def result_axes(self, operator: Operator, fields: Fields) -> Sequence[Axes]:
        return [axes for flag, axes in operator.result_axes if flag is None or fields[flag]]
