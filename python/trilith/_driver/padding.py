"""Sets a layer's padding aside. PyTorch works only on the mask, and nothing is read on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._driver.operators import declare
from trilith._torch.calls import call
from trilith.dialect import tokens

MOVE_TOKENS = declare(tokens.Move)


class Padding(NamedTuple):
    """Padding that follows its sequence is never seen, so moving it to the end takes the place of a mask."""

    sources: Tensor  # where each token stood, once the tokens come first; -1 after the last
    destinations: Tensor  # the inverse
    counts: Tensor  # of each sequence's tokens

    @classmethod
    def of(cls, mask: Tensor) -> "Padding":
        is_token = mask != 0
        order = (~is_token).to(torch.uint8).argsort(dim=1, stable=True)
        sources, destinations = order.where(is_token.gather(1, order), -1), (is_token.cumsum(1) - 1).where(is_token, -1)
        return cls(sources, destinations, is_token.sum(1))

    def to_the_end(self, x: Tensor) -> Tensor:
        """Its rows become zeros, whatever they held. So they do on the way back."""
        moved: Tensor = call(MOVE_TOKENS, x, self.sources, self.destinations)
        return moved

    def back(self, x: Tensor) -> Tensor:
        moved: Tensor = call(MOVE_TOKENS, x, self.destinations, self.sources)
        return moved


def move(x: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
    """The reference."""
    absent = ((sources < 0) | (sources >= x.shape[1]))[..., None]
    return x.gather(1, sources.long()[..., None].masked_fill(absent, 0).expand_as(x)).masked_fill(absent, 0)


def move_back(d_moved: Tensor, destinations: Tensor) -> Tensor:
    return move(d_moved, destinations, destinations)
