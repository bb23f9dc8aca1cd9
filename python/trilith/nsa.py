"""Native Sparse Attention: the whole op, and the primitives that it is made of. docs/nsa.md has the definitions.

Tensors are [batch, length, heads, width]. The queries are the last tokens of their sequence, so a query length
below the key length means decoding. With `cu_seqlens` the batch is 1 and holds packed sequences; it is a tensor of
their boundaries, or a (query, key) pair of such tensors.
"""

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from trilith._frontend import nsa as _operators
from trilith._frontend.calls import call as _call
from trilith._frontend.nsa_arguments import Boundaries as _Boundaries
from trilith._frontend.nsa_arguments import boundaries as _boundaries
from trilith._frontend.nsa_arguments import counts_and_slots as _counts_and_slots
from trilith._frontend.nsa_arguments import require_compressed_gate as _require_compressed_gate

__all__ = [
    "compress",
    "compressed_attention",
    "gated_combine",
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

    Returns:
        The output, [B, Tq, Hq, Dv]. With `return_block_indices`, a pair of it and the lists.
    """
    choosing = block_indices is None
    selection = _counts_and_slots(block_counts, max_block_count, block_size, choosing)
    rest = (*selection, block_size, window_size, scale, *_boundaries(cu_seqlens))
    output: Tensor
    if block_indices is None:
        _require_compressed_gate(g_cmp)
        output, indices = _call(_operators.ATTENTION, q, k, v, g_cmp, g_slc, g_swa, *rest)
    else:
        indices = block_indices
        output = _call(_operators.ATTENTION_WITH_INDICES, q, k, v, g_cmp, g_slc, g_swa, indices, *rest)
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
) -> tuple[Tensor, Tensor]:
    """Attention over the pooled blocks that end at or before each query. Returns the output and its log-sum-exp.

    `k` and `v` come from `compress`. `key_length` and `cu_seqlens` count the tokens before pooling.
    """
    arguments = (q, k, v, key_length, block_size, scale, *_boundaries(cu_seqlens))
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
) -> Tensor:
    """The best blocks of each query and key head: int32 [B, Tq, Hk, n], ascending, with -1 in unused slots.

    `k` is pooled, and `lse` is what `compressed_attention` returned for it. The rest is as in `parallel_nsa`.
    """
    selection = _counts_and_slots(block_counts, max_block_count, block_size, choosing=True)
    arguments = (q, k, lse, key_length, *selection, block_size, scale, *_boundaries(cu_seqlens))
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
