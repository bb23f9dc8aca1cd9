"""What a layer does to its inputs before attention."""

from torch import Tensor

from trilith._torch.calls import call
from trilith.nsa._operators import BRANCH_GATES, ROTATE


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
