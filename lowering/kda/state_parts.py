"""A state that decoding holds in parts along the key axis, in the order in which it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trilith.language.arithmetic import Expr, fma
from trilith.language.tiles import reduce


@dataclass(frozen=True)
class StateOrder:
    v_first: bool

    @property
    def key_axis(self) -> int:
        return int(self.v_first)

    def pair(self, channels: Any, values: Any) -> tuple[Any, Any]:
        """In the order of the state's axes."""
        return (values, channels) if self.v_first else (channels, values)

    def dot(self, state: Sequence[Expr], vector: Sequence[Expr]) -> Expr:
        """Along the key axis. The parts are added first, so that the sum crosses few lanes."""
        total = state[0] * vector[0]
        for part, factors in zip(state[1:], vector[1:], strict=True):
            total = fma(part, factors, total)
        return reduce(total, "sum", self.key_axis)
