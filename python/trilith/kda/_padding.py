"""Sets a layer's padding aside. PyTorch works only on the mask, and nothing is read on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._driver.operators import declare
from trilith._torch.calls import call
from trilith.dialect import kda

REORDER = declare(kda.Reorder)


class Order(NamedTuple):
    """Of each row's tokens, as `kda.reorder` takes it."""

    sources: Tensor
    places: Tensor

    @classmethod
    def padding_last(cls, is_token: Tensor) -> "Order":
        """A causal layer never sees padding that follows its sequence."""
        sources = (~is_token).to(torch.uint8).argsort(dim=1, stable=True)
        return cls(sources.where(is_token.gather(1, sources), -1), (is_token.cumsum(1) - 1).where(is_token, -1))

    def apply(self, x: Tensor) -> Tensor:
        moved: Tensor = call(REORDER, x, self.sources, self.places)
        return moved

    def undo(self, x: Tensor) -> Tensor:
        """With zeros where the padding was."""
        return Order(self.places, self.sources).apply(x)


def as_one_row(x: Tensor) -> Tensor:
    return x.flatten(0, 1)[None]
