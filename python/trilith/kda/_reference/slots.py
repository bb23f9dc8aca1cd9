"""Where the references find a sequence's tokens and its state."""

from itertools import pairwise

from torch import Tensor


def rows_of(tokens: Tensor, cu_seqlens: Tensor | None) -> list[tuple[int, int]]:
    """The start and the stop of each sequence, among all the rows of a batch."""
    batch, length = tokens.shape[:2]
    edges = [length * row for row in range(batch + 1)] if cu_seqlens is None else cu_seqlens.clamp(0, length).tolist()
    return list(pairwise(edges))


def slot_in(pool: Tensor, indices: Tensor | None, number: int, null_slot: int) -> int | None:
    """That of a sequence, or None if it is padding."""
    if indices is None:
        return number
    return slot if 0 <= (slot := int(indices[number])) < len(pool) and slot != null_slot else None
