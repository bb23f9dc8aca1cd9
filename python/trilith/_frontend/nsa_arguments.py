"""From FLA's arguments, some of which take several forms, to the operators' parameters, which take one."""

from typing import TypeAlias

from torch import Tensor

from trilith._frontend.checks import integer, mismatch, tensor

Boundaries: TypeAlias = Tensor | tuple[Tensor, Tensor] | None

_USUAL_BLOCK_COUNT = 16


def boundaries(cu_seqlens: object) -> tuple[Tensor | None, Tensor | None]:
    """The queries' boundaries, and the keys' if they have their own."""
    if cu_seqlens is None or isinstance(cu_seqlens, Tensor):
        return cu_seqlens, None
    if not isinstance(cu_seqlens, tuple | list) or len(cu_seqlens) != 2:
        raise TypeError(mismatch("cu_seqlens", type(cu_seqlens).__name__, "a tensor or a (query, key) pair of tensors"))
    return tensor("cu_seqlens[0]", cu_seqlens[0]), tensor("cu_seqlens[1]", cu_seqlens[1])


def counts_and_slots(
    block_counts: object, max_block_count: object, block_size: object, choosing: bool
) -> tuple[Tensor | None, int | None]:
    """Each list's own count, if it has one, and the bound on them all. A given list bounds itself."""
    bound = None if max_block_count is None else integer("max_block_count", max_block_count, 1)
    if not isinstance(block_counts, Tensor):
        count = integer("block_counts", block_counts, 1)
        if bound is not None and count > bound:
            raise ValueError(mismatch("block_counts", count, f"at most max_block_count, which is {bound}"))
        return None, count
    if bound is None and choosing:
        # FLA chooses at most block_size // 2 blocks, so no call that it accepts is cut short.
        bound = max(_USUAL_BLOCK_COUNT, integer("block_size", block_size, 1) // 2)
    return block_counts, bound


def refuse_straight_through(straight_through: object) -> None:
    if straight_through is not False:
        raise ValueError(mismatch("straight_through", straight_through, "False, since block_indices are not chosen"))


def require_compressed_gate(g_cmp: object) -> None:
    if g_cmp is None:
        raise ValueError(mismatch("g_cmp", None, "a tensor, since without block_indices that branch picks the blocks"))
