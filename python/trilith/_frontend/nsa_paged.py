"""What `trilith.nsa` offers for decoding. docs/nsa-decoding.md describes the cache."""

from typing import Literal, overload

import torch
from torch import Tensor

from trilith._frontend.calls import call
from trilith._frontend.checks import integer
from trilith._frontend.nsa_decoding import APPEND, PAGED_ATTENTION
from trilith._frontend.updates import update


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
    """
    update(
        APPEND, k, v, key_pages, value_pages, pooled_keys, pooled_values, page_table, lengths, block_size, cu_seqlens
    )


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
) -> Tensor | tuple[Tensor, Tensor]:
    """`parallel_nsa` for each request's last Tq tokens, whose keys and values `append_to_pages` has written.

    `q` is [B, Tq, Hq, Dk]. The cache and `cu_seqlens` are as in `append_to_pages`, and the rest as in `parallel_nsa`.
    """
    cache = (key_pages, value_pages, pooled_keys, pooled_values, page_table, lengths)
    options = (integer("block_counts", block_counts, 1), block_size, window_size, scale, cu_seqlens)
    results = call(PAGED_ATTENTION, q, *cache, g_cmp, g_slc, g_swa, *options, return_block_indices)
    if return_block_indices:
        return results[0], results[1]
    output: Tensor = results if isinstance(results, Tensor) else results[0]
    return output


class PagedCache:
    """The tensors of one layer's cache, for a batch in which every request has pages of its own.

    `lengths` lives on the cache's device, and is changed only in place, so a step can be captured in a CUDA graph.
    To take tokens back, lower it: `cache.lengths -= rejected`.
    """

    def __init__(
        self,
        batch: int,
        max_length: int,
        key_heads: int,
        key_width: int,
        value_width: int | None = None,
        *,
        block_size: int = 64,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        batch, key_heads = integer("batch", batch, 0), integer("key_heads", key_heads, 1)
        key_width = integer("key_width", key_width, 1)
        value_width = key_width if value_width is None else integer("value_width", value_width, 1)
        self.block_size = integer("block_size", block_size, 1)
        pages = -(-integer("max_length", max_length, 0) // self.block_size)
        self.key_pages, self.value_pages, self.pooled_keys, self.pooled_values = (
            torch.empty(batch * pages, rows, key_heads, width, dtype=dtype, device=device)
            for rows in (self.block_size, 1)
            for width in (key_width, value_width)
        )
        self.page_table = torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The cache as `append_to_pages` and `paged_nsa` take it."""
        return self.key_pages, self.value_pages, self.pooled_keys, self.pooled_values, self.page_table, self.lengths

    def append(self, k: Tensor, v: Tensor) -> None:
        """Adds [batch, Tq, Hk, D] tokens to the end of each request. A call that raises leaves `lengths` as it was."""
        grown = self.lengths + k.shape[1]
        append_to_pages(k, v, *self.tensors[:5], grown, self.block_size)
        self.lengths.copy_(grown)

    def attend(
        self,
        q: Tensor,
        g_cmp: Tensor,
        g_slc: Tensor | None = None,
        g_swa: Tensor | None = None,
        *,
        block_counts: int = 16,
        window_size: int = 0,
        scale: float | None = None,
    ) -> Tensor:
        """`paged_nsa` for the last Tq tokens of each request."""
        return paged_nsa(
            q,
            *self.tensors,
            g_cmp,
            g_slc,
            g_swa,
            block_counts=block_counts,
            block_size=self.block_size,
            window_size=window_size,
            scale=scale,
        )
