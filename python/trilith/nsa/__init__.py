"""Native Sparse Attention: the whole op, and the primitives that it is made of. docs/nsa.md has the definitions.

Tensors are [batch, length, heads, width]. The queries are the last tokens of their sequence, so a query length
below the key length means decoding. With `cu_seqlens` the batch is 1 and holds packed sequences; it is a tensor of
their boundaries, or a (query, key) pair of such tensors.
"""

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from trilith._torch.calls import call as _call
from trilith.nsa import _arguments, _operators
from trilith.nsa._arguments import Boundaries as _Boundaries
from trilith.nsa._cache import GeneralPagedCache, PagedCache
from trilith.nsa._general_paged import append_to_general_pages, paged_general_nsa
from trilith.nsa._inputs import branch_gates, rotate
from trilith.nsa._layer import NativeSparseAttention
from trilith.nsa._paged import append_to_pages, paged_nsa

__all__ = [
    "GeneralPagedCache",
    "NativeSparseAttention",
    "PagedCache",
    "append_to_general_pages",
    "append_to_pages",
    "branch_gates",
    "compress",
    "compressed_attention",
    "gated_combine",
    "general_nsa",
    "paged_general_nsa",
    "paged_nsa",
    "parallel_nsa",
    "rotate",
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
    block_counts: Tensor | int | None = ...,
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
    block_counts: Tensor | int | None = ...,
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
    block_counts: Tensor | int | None = None,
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
        block_indices: [B, Tq, Hk, S], block numbers to use in place of the best ones. An entry that is negative,
            past the query's own block, or the same as an earlier one is skipped.
        block_counts: how many blocks a query attends to, as an integer or a [B, Tq, Hk] tensor. Of
            `block_indices`, that many leading entries are read. None reads given lists whole, and otherwise is 16.
        block_size: tokens in a block.
        window_size: keys in the window, counting the query's own. 0 leaves the branch out.
        scale: the factor on the logits. None is Dk ** -0.5.
        cu_seqlens: the boundaries of packed sequences.
        return_block_indices: also return the block lists that were used.
        max_block_count: a bound on a `block_counts` tensor, to which larger counts are cut. Without it or given lists,
            the tensor is read on the host, which a trace or a CUDA graph cannot do.
        straight_through: let the selection branch's gradient reach the scores that chose its blocks. By default the
            lists are constants. The output is the same either way.

    Returns:
        The output, [B, Tq, Hq, Dv]. With `return_block_indices`, a pair of it and the lists.
    """
    tensors, packing, rest = (q, k, v, g_cmp, g_slc, g_swa), _arguments.boundaries(cu_seqlens), (window_size, scale)
    output: Tensor
    if block_indices is not None:
        _arguments.refuse_straight_through(straight_through)
        counts, slots = _arguments.given_counts(block_counts, max_block_count)
        operands = (*tensors, block_indices, counts, *packing)
        output = _call(_operators.ATTENTION_WITH_INDICES, *operands, block_size, slots, *rest)
        return (output, block_indices) if return_block_indices else output
    _arguments.require_compressed_gate(g_cmp)
    choice = _arguments.choice(block_counts, max_block_count, block_size, q, k)
    output, indices = _call(
        _operators.ATTENTION, *tensors, choice.counts, *packing, block_size, choice.slots, *rest, straight_through
    )
    return (output, choice.trimmed(indices)) if return_block_indices else output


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
    choice = _arguments.choice(block_counts, max_block_count, block_size, q, k)
    shared = (q, k, v, g_cmp, g_slc, g_swa, choice.counts, *_arguments.boundaries(cu_seqlens))
    attributes = (block_size, choice.slots, window_size, scale, straight_through, entry_length, stride)
    output, indices = _call(_operators.GENERAL, *shared, k_cmp, v_cmp, k_swa, v_swa, cu_entries, *attributes)
    return (output, choice.trimmed(indices)) if return_block_indices else output


def compress(x: Tensor, block_size: int = 64, *, cu_seqlens: Tensor | None = None) -> Tensor:
    """The mean of each block of tokens: [B, T, H, D] gives [B, ceil(T / block_size), H, D].

    N packed sequences give T // block_size + N entries. Each sequence's entries follow those of the one before it,
    and the rest are zero.
    """
    pooled: Tensor = _call(_operators.COMPRESS, x, cu_seqlens, block_size)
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
    arguments = (
        q,
        k,
        v,
        key_length,
        *_arguments.boundaries(cu_seqlens),
        cu_entries,
        block_size,
        entry_length,
        stride,
        scale,
    )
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
    choice = _arguments.choice(block_counts, max_block_count, block_size, q, key_length)
    operands = (q, k, lse, key_length, choice.counts, *_arguments.boundaries(cu_seqlens), cu_entries)
    arguments = (*operands, block_size, choice.slots, entry_length, stride, scale)
    return choice.trimmed(_call(_operators.SELECT_BLOCKS, *arguments))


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
    counts, slots = _arguments.given_counts(block_counts)
    arguments = (q, k, v, block_indices, counts, *_arguments.boundaries(cu_seqlens), block_size, slots, scale)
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
    output, lse = _call(_operators.WINDOW_ATTENTION, q, k, v, *_arguments.boundaries(cu_seqlens), window_size, scale)
    return output, lse


def gated_combine(branches: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
    """The sum of `gates[i][..., None] * branches[i]`, for branches [B, Tq, Hq, Dv] and gates [B, Tq, Hq]."""
    output: Tensor = _call(_operators.GATED_COMBINE, branches, gates)
    return output


_FLA_OPS = "fla.ops.nsa", parallel_nsa  # for `trilith.patch_fla`
