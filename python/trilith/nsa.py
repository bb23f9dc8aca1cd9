"""Native Sparse Attention: the whole op, and the primitives that it is made of. docs/nsa.md has the definitions.

Tensors are [batch, length, heads, width]. The queries are the last tokens of their sequence, so a query length
below the key length means decoding. With `cu_seqlens` the batch is 1 and holds packed sequences; it is a tensor of
their boundaries, or a (query, key) pair of such tensors.
"""

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from trilith._frontend import nsa as _operators
from trilith._frontend import nsa_training as _nsa_training  # noqa: F401  (it registers the derivatives)
from trilith._frontend.calls import call as _call
from trilith._frontend.nsa_arguments import Boundaries as _Boundaries
from trilith._frontend.nsa_arguments import boundaries as _boundaries
from trilith._frontend.nsa_arguments import counts_and_slots as _counts_and_slots
from trilith._frontend.nsa_arguments import refuse_straight_through as _refuse_straight_through
from trilith._frontend.nsa_arguments import require_compressed_gate as _require_compressed_gate
from trilith._frontend.nsa_layer import NativeSparseAttention
from trilith._frontend.nsa_paged import PagedCache, append_to_pages, paged_nsa

__all__ = [
    "NativeSparseAttention",
    "PagedCache",
    "append_to_pages",
    "compress",
    "compressed_attention",
    "gated_combine",
    "general_nsa",
    "paged_nsa",
    "parallel_nsa",
    "select_blocks",
    "selected_attention",
    "window_attention",
]


@overload
def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = ...,
    g_slc: Tensor | None = ...,
    g_swa: Tensor | None = ...,
    block_indices: Tensor | None = ...,
    block_counts: Tensor | int = ...,
    block_size: int = ...,
    window_size: int = ...,
    scale: float | None = ...,
    cu_seqlens: _Boundaries = ...,
    *,
    return_block_indices: Literal[False] = ...,
    max_block_count: int | None = ...,
    straight_through: bool = ...,
) -> Tensor: ...


@overload
def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = ...,
    g_slc: Tensor | None = ...,
    g_swa: Tensor | None = ...,
    block_indices: Tensor | None = ...,
    block_counts: Tensor | int = ...,
    block_size: int = ...,
    window_size: int = ...,
    scale: float | None = ...,
    cu_seqlens: _Boundaries = ...,
    *,
    return_block_indices: Literal[True],
    max_block_count: int | None = ...,
    straight_through: bool = ...,
) -> tuple[Tensor, Tensor]: ...


def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | int = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    cu_seqlens: _Boundaries = None,
    *,
    return_block_indices: bool = False,
    max_block_count: int | None = None,
    straight_through: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The gated sum of attention over pooled blocks, over the best blocks and over a sliding window.

    Args:
        q: [B, Tq, Hq, Dk].
        k: [B, Tk, Hk, Dk], where Hk divides Hq and Tk >= Tq.
        v: [B, Tk, Hk, Dv].
        g_cmp: [B, Tq, Hq], the compressed branch's gate. None leaves that branch out, and needs `block_indices`.
        g_slc: the selection branch's gate. None is 1.
        g_swa: the window's gate, needed if `window_size` is above 0.
        block_indices: [B, Tq, Hk, S], distinct block numbers to use in place of the best ones. An entry that is
            negative or past the query's own block is skipped.
        block_counts: how many blocks a query attends to, as an integer or a [B, Tq, Hk] tensor. Of
            `block_indices`, that many leading entries are read.
        block_size: tokens in a block.
        window_size: keys in the window, counting the query's own. 0 leaves the branch out.
        scale: the factor on the logits. None is Dk ** -0.5.
        cu_seqlens: the boundaries of packed sequences.
        return_block_indices: also return the block lists that were used.
        max_block_count: a bound on a `block_counts` tensor, which is never read on the host. Larger counts are cut to
            it. By default it is S for given lists, and otherwise the greater of 16 and `block_size // 2`.
        straight_through: let the selection branch's gradient reach the scores that chose its blocks. By default the
            lists are constants. The output is the same either way.

    Returns:
        The output, [B, Tq, Hq, Dv]. With `return_block_indices`, a pair of it and the lists.
    """
    choosing = block_indices is None
    selection = _counts_and_slots(block_counts, max_block_count, block_size, choosing)
    sizes, rest = (*selection, block_size, window_size), (scale, *_boundaries(cu_seqlens))
    output: Tensor
    if block_indices is None:
        _require_compressed_gate(g_cmp)
        output, indices = _call(_operators.ATTENTION, q, k, v, g_cmp, g_slc, g_swa, *sizes, straight_through, *rest)
    else:
        _refuse_straight_through(straight_through)
        indices = block_indices
        output = _call(_operators.ATTENTION_WITH_INDICES, q, k, v, g_cmp, g_slc, g_swa, indices, *sizes, *rest)
    return (output, indices) if return_block_indices else output


@overload
def general_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cmp: Tensor,
    v_cmp: Tensor,
    k_swa: Tensor,
    v_swa: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    *,
    block_counts: Tensor | int = ...,
    block_size: int = ...,
    window_size: int = ...,
    entry_length: int = ...,
    stride: int = ...,
    scale: float | None = ...,
    cu_seqlens: _Boundaries = ...,
    cu_entries: Tensor | None = ...,
    return_block_indices: Literal[False] = ...,
    max_block_count: int | None = ...,
    straight_through: bool = ...,
) -> Tensor: ...


@overload
def general_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cmp: Tensor,
    v_cmp: Tensor,
    k_swa: Tensor,
    v_swa: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    *,
    block_counts: Tensor | int = ...,
    block_size: int = ...,
    window_size: int = ...,
    entry_length: int = ...,
    stride: int = ...,
    scale: float | None = ...,
    cu_seqlens: _Boundaries = ...,
    cu_entries: Tensor | None = ...,
    return_block_indices: Literal[True],
    max_block_count: int | None = ...,
    straight_through: bool = ...,
) -> tuple[Tensor, Tensor]: ...


def general_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cmp: Tensor,
    v_cmp: Tensor,
    k_swa: Tensor,
    v_swa: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    *,
    block_counts: Tensor | int = 16,
    block_size: int = 64,
    window_size: int = 512,
    entry_length: int = 32,
    stride: int = 16,
    scale: float | None = None,
    cu_seqlens: _Boundaries = None,
    cu_entries: Tensor | None = None,
    return_block_indices: bool = False,
    max_block_count: int | None = None,
    straight_through: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """NSA as the paper defines it: the caller compresses, and each branch has its own keys and values.

    The defaults are the paper's. Arguments that are not listed here are as in `parallel_nsa`.

    Args:
        k, v: the selection branch's keys and values.
        k_cmp, v_cmp: [B, C, Hk, Dk] and [B, C, Hk, Dv]. Entry c stands for `entry_length` tokens from `c * stride`,
            so C is at least `(Tk - entry_length) // stride + 1`.
        k_swa, v_swa: the window's keys and values, shaped like `k` and `v`.
        entry_length: tokens in an entry, at most `block_size`.
        stride: tokens from one entry to the next. It divides `entry_length` and `block_size`.
        cu_entries: the boundaries of the packed sequences' entries. By default a sequence of T tokens takes
            `ceil(T / stride)` of them.
    """
    tensors = (q, k, v, k_cmp, v_cmp, k_swa, v_swa, g_cmp, g_slc, g_swa)
    sizes = (*_counts_and_slots(block_counts, max_block_count, block_size, choosing=True), block_size, window_size)
    rest = (entry_length, stride, cu_entries, straight_through, scale, *_boundaries(cu_seqlens))
    output, indices = _call(_operators.GENERAL, *tensors, *sizes, *rest)
    return (output, indices) if return_block_indices else output


def compress(x: Tensor, block_size: int = 64, *, cu_seqlens: Tensor | None = None) -> Tensor:
    """The mean of each block of tokens: [B, T, H, D] gives [B, ceil(T / block_size), H, D].

    N packed sequences give T // block_size + N entries. Each sequence's entries follow those of the one before it,
    and the rest are zero.
    """
    pooled: Tensor = _call(_operators.COMPRESS, x, block_size, cu_seqlens)
    return pooled


def compressed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_length: int,
    block_size: int = 64,
    *,
    scale: float | None = None,
    cu_seqlens: _Boundaries = None,
    entry_length: int | None = None,
    stride: int | None = None,
    cu_entries: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over the pooled blocks that end at or before each query. Returns the output and its log-sum-exp.

    `k` and `v` come from `compress`. `key_length` and `cu_seqlens` count the tokens before pooling. For entries of
    the caller's own making, the last three are as in `general_nsa`; `entry_length` defaults to `block_size`, and
    `stride` to `entry_length`.
    """
    arguments = (q, k, v, key_length, block_size, entry_length, stride, cu_entries, scale, *_boundaries(cu_seqlens))
    output, lse = _call(_operators.COMPRESSED_ATTENTION, *arguments)
    return output, lse


def select_blocks(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    key_length: int,
    block_counts: Tensor | int = 16,
    block_size: int = 64,
    *,
    scale: float | None = None,
    cu_seqlens: _Boundaries = None,
    max_block_count: int | None = None,
    entry_length: int | None = None,
    stride: int | None = None,
    cu_entries: Tensor | None = None,
) -> Tensor:
    """The best blocks of each query and key head: int32 [B, Tq, Hk, n], ascending, with -1 in unused slots.

    `k` and the last three are what `compressed_attention` took, and `lse` is what it returned. An entry counts towards
    a block by the tokens that they share. The rest is as in `parallel_nsa`.
    """
    selection = _counts_and_slots(block_counts, max_block_count, block_size, choosing=True)
    entries = (entry_length, stride, cu_entries)
    arguments = (q, k, lse, key_length, *selection, block_size, *entries, scale, *_boundaries(cu_seqlens))
    indices: Tensor = _call(_operators.SELECT_BLOCKS, *arguments)
    return indices


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_counts: Tensor | int | None = None,
    block_size: int = 64,
    *,
    scale: float | None = None,
    cu_seqlens: _Boundaries = None,
) -> tuple[Tensor, Tensor]:
    """Causal attention over the tokens of the listed blocks. Returns the output and its log-sum-exp.

    `block_counts` says how many leading entries of each list are read. None reads them all.
    """
    selection: tuple[Tensor | None, int | None] = (None, None)
    if block_counts is not None:
        selection = _counts_and_slots(block_counts, None, block_size, choosing=False)
    arguments = (q, k, v, block_indices, *selection, block_size, scale, *_boundaries(cu_seqlens))
    output, lse = _call(_operators.SELECTED_ATTENTION, *arguments)
    return output, lse


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int = 512,
    *,
    scale: float | None = None,
    cu_seqlens: _Boundaries = None,
) -> tuple[Tensor, Tensor]:
    """Attention over the last `window_size` keys, counting the query's own. Returns the output and its log-sum-exp."""
    output, lse = _call(_operators.WINDOW_ATTENTION, q, k, v, window_size, scale, *_boundaries(cu_seqlens))
    return output, lse


def gated_combine(branches: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
    """The sum of `gates[i][..., None] * branches[i]`, for branches [B, Tq, Hq, Dv] and gates [B, Tq, Hq]."""
    output: Tensor = _call(_operators.GATED_COMBINE, branches, gates)
    return output
