"""What `trilith.nsa` offers for decoding. docs/nsa-decoding.md describes the cache."""

from typing import Literal, overload

from torch import Tensor

from trilith._torch.calls import call
from trilith._torch.checks import integer
from trilith._torch.updates import update
from trilith.nsa._operators import APPEND, PAGED_ATTENTION


def append_to_pages(
    k: Tensor,
    v: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    pooled_keys: Tensor,
    pooled_values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    block_size: int = 64,
    *,
    cu_seqlens: Tensor | None = None,
    batch_invariant: bool = False,
) -> None:
    """Writes each request's newest tokens to its pages, and pools the blocks that they complete, all in place.

    Args:
        k: [B, Tq, Hk, Dk], the keys of each request's last Tq tokens.
        v: [B, Tq, Hk, Dv].
        key_pages: [pages, page size, Hk, Dk]. The page size is a multiple of `block_size`.
        value_pages: [pages, page size, Hk, Dv].
        pooled_keys: [pages, page size // block_size, Hk, Dk], the mean of each full block.
        pooled_values: [pages, page size // block_size, Hk, Dv].
        page_table: [requests, most pages], each request's pages in order.
        lengths: [requests], the tokens of each request, counting the new ones. 0 marks padding.
        block_size: tokens in a block.
        cu_seqlens: [requests + 1], if the requests' new tokens are packed into a batch of 1.
        batch_invariant: give a block's mean the same bits, however its tokens were shared out among calls.
    """
    cache = (key_pages, value_pages, pooled_keys, pooled_values, page_table, lengths)
    update(APPEND, k, v, *cache, cu_seqlens, block_size, batch_invariant)


@overload
def paged_nsa(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    pooled_keys: Tensor,
    pooled_values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor | None = ...,
    g_swa: Tensor | None = ...,
    *,
    block_counts: int = ...,
    block_size: int = ...,
    window_size: int = ...,
    scale: float | None = ...,
    cu_seqlens: Tensor | None = ...,
    return_block_indices: Literal[False] = ...,
    batch_invariant: bool = ...,
) -> Tensor: ...


@overload
def paged_nsa(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    pooled_keys: Tensor,
    pooled_values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor | None = ...,
    g_swa: Tensor | None = ...,
    *,
    block_counts: int = ...,
    block_size: int = ...,
    window_size: int = ...,
    scale: float | None = ...,
    cu_seqlens: Tensor | None = ...,
    return_block_indices: Literal[True],
    batch_invariant: bool = ...,
) -> tuple[Tensor, Tensor]: ...


def paged_nsa(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    pooled_keys: Tensor,
    pooled_values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    *,
    block_counts: int = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    return_block_indices: bool = False,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`parallel_nsa` for each request's last Tq tokens, whose keys and values `append_to_pages` has written.

    `q` is [B, Tq, Hq, Dk]. The cache and `cu_seqlens` are as in `append_to_pages`, and the rest as in `parallel_nsa`.
    With `batch_invariant`, a token's output and blocks depend only on its own inputs and on its request's cache.
    """
    cache = (key_pages, value_pages, pooled_keys, pooled_values, page_table, lengths)
    options = (cu_seqlens, block_size, integer("block_counts", block_counts, 1), window_size, scale)
    results = call(PAGED_ATTENTION, q, *cache, g_cmp, g_slc, g_swa, *options, return_block_indices, batch_invariant)
    if return_block_indices:
        return results[0], results[1]
    output: Tensor = results if isinstance(results, Tensor) else results[0]
    return output
