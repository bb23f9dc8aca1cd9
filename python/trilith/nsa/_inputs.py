"""What a layer does to its inputs before attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._torch.calls import call
from trilith.nsa._operators import BRANCH_GATES, MOVE_TOKENS, ROTATE


def rotate(
    x: Tensor, theta: float = 10000.0, *, offsets: Tensor | None = None, cu_seqlens: Tensor | None = None
) -> Tensor:
    """Rotary position encoding: elements i and i + D / 2 of a head turn by position * theta ** (-2 * i / D).

    Args:
        x: [B, T, H, D], queries or keys.
        theta: the base of the frequencies, 1 or more.
        offsets: [sequences], the position of each sequence's first token, such as the lengths of a cache. None is 0.
        cu_seqlens: [sequences + 1], if the sequences are packed into a batch of 1.
    """
    rotated: Tensor = call(ROTATE, x, offsets, cu_seqlens, theta)
    return rotated


def branch_gates(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`logits.sigmoid().unbind(3)` for [B, T, Hq, 3], as contiguous `g_cmp`, `g_slc` and `g_swa`."""
    g_cmp, g_slc, g_swa = call(BRANCH_GATES, logits)
    return g_cmp, g_slc, g_swa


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
