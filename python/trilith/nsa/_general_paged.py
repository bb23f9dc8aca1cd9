"""Decoding for the paper's variant. docs/nsa-decoding.md describes the cache."""

from typing import Literal, overload

from torch import Tensor

from trilith._torch.calls import call
from trilith._torch.checks import integer
from trilith._torch.updates import update
from trilith.nsa._operators import GENERAL_APPEND, PAGED_GENERAL_ATTENTION


def append_to_general_pages(
    k: Tensor,
    v: Tensor,
    k_cmp: Tensor,
    v_cmp: Tensor,
    k_swa: Tensor,
    v_swa: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    k_cmp_pages: Tensor,
    v_cmp_pages: Tensor,
    k_swa_pages: Tensor,
    v_swa_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    entry_length: int = 32,
    stride: int = 16,
    cu_seqlens: Tensor | None = None,
    cu_entries: Tensor | None = None,
) -> None:
    """Writes each request's newest tokens to its pages, with the compressed entries that they complete, all in place.

    Arguments that are not listed here are as in `append_to_pages` and `general_nsa`.

    Args:
        k_cmp, v_cmp: [B, C, Hk, Dk] and [B, C, Hk, Dv]. A request's rows start with the entries whose last tokens are
            new, in order, and the rest are not read. C = ceil(Tq / stride) is always enough.
        k_swa, v_swa: the window's keys and values, shaped like `k` and `v`.
        k_cmp_pages, v_cmp_pages: [pages, page size // stride, Hk, Dk or Dv].
        k_swa_pages, v_swa_pages: shaped like `key_pages` and `value_pages`.
        cu_entries: [requests + 1], the boundaries of packed requests' rows of `k_cmp`. By default a request of n new
            tokens takes ceil(n / stride) of them.
    """
    cache = (key_pages, value_pages, k_cmp_pages, v_cmp_pages, k_swa_pages, v_swa_pages, page_table, lengths)
    update(GENERAL_APPEND, k, v, k_cmp, v_cmp, k_swa, v_swa, *cache, cu_seqlens, cu_entries, entry_length, stride)


@overload
def paged_general_nsa(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    k_cmp_pages: Tensor,
    v_cmp_pages: Tensor,
    k_swa_pages: Tensor,
    v_swa_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    *,
    block_counts: int = ...,
    block_size: int = ...,
    window_size: int = ...,
    entry_length: int = ...,
    stride: int = ...,
    scale: float | None = ...,
    cu_seqlens: Tensor | None = ...,
    return_block_indices: Literal[False] = ...,
    batch_invariant: bool = ...,
) -> Tensor: ...


@overload
def paged_general_nsa(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    k_cmp_pages: Tensor,
    v_cmp_pages: Tensor,
    k_swa_pages: Tensor,
    v_swa_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    *,
    block_counts: int = ...,
    block_size: int = ...,
    window_size: int = ...,
    entry_length: int = ...,
    stride: int = ...,
    scale: float | None = ...,
    cu_seqlens: Tensor | None = ...,
    return_block_indices: Literal[True],
    batch_invariant: bool = ...,
) -> tuple[Tensor, Tensor]: ...


def paged_general_nsa(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    k_cmp_pages: Tensor,
    v_cmp_pages: Tensor,
    k_swa_pages: Tensor,
    v_swa_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    *,
    block_counts: int = 16,
    block_size: int = 64,
    window_size: int = 512,
    entry_length: int = 32,
    stride: int = 16,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    return_block_indices: bool = False,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`general_nsa` for each request's last Tq tokens, which `append_to_general_pages` has written.

    The cache is as there, and its page size is a multiple of `block_size`. The rest is as in `paged_nsa`.
    """
    cache = (key_pages, value_pages, k_cmp_pages, v_cmp_pages, k_swa_pages, v_swa_pages, page_table, lengths)
    sizes = (entry_length, stride, block_size, integer("block_counts", block_counts, 1), window_size)
    options = (scale, return_block_indices, batch_invariant)
    results = call(PAGED_GENERAL_ATTENTION, q, *cache, g_cmp, g_slc, g_swa, cu_seqlens, *sizes, *options)
    if return_block_indices:
        return results[0], results[1]
    output: Tensor = results if isinstance(results, Tensor) else results[0]
    return output
