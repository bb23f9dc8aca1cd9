"""Native Sparse Attention in plain PyTorch: every branch is dense attention under a mask."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from trilith._reference.chunks import Chunk, chunks, spans
from trilith._reference.precision import wide_type, widen

# The keys that a chunk may look at, and a mask over them that broadcasts to [batch, key heads, group, rows, keys].
_View = tuple[slice, Tensor]


def _logits(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    grouped = torch.unflatten(widen(q), 2, (k.shape[2], q.shape[2] // k.shape[2]))
    return torch.einsum("bihgd,bjhd->bhgij", grouped, widen(k)) * (q.shape[3] ** -0.5 if scale is None else scale)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, parts: Iterable[Chunk], view: Callable[[Chunk], _View]
) -> tuple[Tensor, Tensor]:
    output = q.new_zeros(*q.shape[:3], v.shape[3])
    lse = q.new_full(q.shape[:3], -math.inf, dtype=wide_type(q))
    for chunk in parts:
        keys, visible = view(chunk)
        empty = ~visible.any(-1, keepdim=True)
        # An empty row keeps its logits until the end: a softmax of nothing but -inf would have a NaN gradient.
        logits = _logits(q[:, chunk.rows], k[:, keys], scale).masked_fill(~(visible | empty), -math.inf)
        weights = logits.softmax(-1).masked_fill(empty, 0)
        output[:, chunk.rows] = torch.einsum("bhgij,bjhd->bihgd", weights, widen(v[:, keys])).flatten(2, 3)
        row_lse = logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
        lse[:, chunk.rows] = row_lse.flatten(1, 2).transpose(1, 2)
    return output, lse


def _pooled_view(chunk: Chunk, k: Tensor, block_size: int) -> _View:
    entries = torch.arange(chunk.stop // block_size, device=k.device)
    needed = chunk.first_entry + len(entries)
    if len(entries) and needed > k.shape[1]:
        raise ValueError(f"k: found {k.shape[1]} pooled entries, expected at least {needed} for these cu_seqlens")
    return slice(chunk.first_entry, needed), entries < (chunk.positions + 1) // block_size


def compress(x: Tensor, block_size: int, cu_seqlens: Tensor | None = None) -> Tensor:
    batch, length, heads, width = x.shape
    entries = -(-length // block_size) if cu_seqlens is None else length // block_size + len(cu_seqlens) - 1
    pooled = x.new_zeros(batch, entries, heads, width)
    first = 0
    for span in spans(cu_seqlens, length):
        tokens = widen(x[:, span.start : span.stop])
        whole, rest = divmod(len(span), block_size)
        blocks = tokens[:, : whole * block_size].reshape(batch, whole, block_size, heads, width)
        pooled[:, first : first + whole] = blocks.mean(2)
        if rest:
            pooled[:, first + whole] = tokens[:, -rest:].mean(1)
        first += whole + bool(rest)
    return pooled


def compressed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_length: int,
    block_size: int,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    parts = chunks(q, key_length, cu_seqlens, cu_seqlens_k, block_size)
    return _attend(q, k, v, scale, parts, lambda chunk: _pooled_view(chunk, k, block_size))


def block_importance(q: Tensor, k: Tensor, lse: Tensor, chunk: Chunk, block_size: int, scale: float | None) -> Tensor:
    """[batch, rows, key heads, blocks]: a group's summed probabilities, for every block that a row may choose."""
    keys, visible = _pooled_view(chunk, k, block_size)
    logits = _logits(q[:, chunk.rows], k[:, keys], scale)
    row_lse = lse[:, chunk.rows].transpose(1, 2).reshape(*logits.shape[:4], 1)
    importance = (logits - row_lse).exp().masked_fill(~visible, 0).sum(2).transpose(1, 2)
    return torch.nn.functional.pad(importance, (0, -(-chunk.stop // block_size) - importance.shape[3]))


def rank_blocks(importance: Tensor, own: Tensor) -> Tensor:
    """Block numbers, best first, and -1 for those past `own`, the block of each row ([rows, 1, 1])."""
    blocks = torch.arange(importance.shape[3], device=importance.device)
    top = torch.finfo(importance.dtype).max
    priority = importance.nan_to_num(0).clamp(max=top / 8).masked_fill(blocks > own, -1)
    for forced, value in ((blocks == own - 1, top / 4), (blocks == 0, top / 2), (blocks == own, top)):
        priority = priority.masked_fill(forced, value)
    ranked = priority.argsort(dim=-1, descending=True, stable=True)
    return ranked.masked_fill(ranked > own, -1)


@torch.no_grad()
def select_blocks(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    key_length: int,
    slots: int,
    block_size: int,
    block_counts: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:
    indices = q.new_full((*q.shape[:2], k.shape[2], slots), -1, dtype=torch.int32)
    for chunk in chunks(q, key_length, cu_seqlens, cu_seqlens_k, block_size):
        importance = block_importance(q, k, lse, chunk, block_size, scale)
        best = rank_blocks(importance, chunk.positions[..., None] // block_size)[..., :slots]
        best = _live_entries(best, block_counts, chunk)
        ascending = best.masked_fill(best < 0, key_length).sort(-1).values
        indices[:, chunk.rows, :, : best.shape[3]] = ascending.masked_fill(ascending == key_length, -1)
    return indices


def _live_entries(lists: Tensor, block_counts: Tensor | None, chunk: Chunk) -> Tensor:
    if block_counts is None:
        return lists
    slots = torch.arange(lists.shape[3], device=lists.device)
    return lists.masked_fill(slots >= block_counts[:, chunk.rows, :, None], -1)


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    slots: int | None = None,
    block_counts: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    def view(chunk: Chunk) -> _View:
        tokens = torch.arange(chunk.stop, device=q.device)
        blocks = -(-chunk.stop // block_size)
        lists = _live_entries(block_indices[:, chunk.rows, :, :slots].long(), block_counts, chunk)
        lists = lists.masked_fill((lists < 0) | (lists > blocks), blocks)  # A spare column takes the junk.
        chosen = lists.new_zeros(*lists.shape[:3], blocks + 1, dtype=torch.bool).scatter(3, lists, True)
        visible = chosen[..., tokens // block_size].transpose(1, 2) & (tokens <= chunk.positions)
        return slice(chunk.first_key, chunk.first_key + chunk.stop), visible[:, :, None]

    return _attend(q, k, v, scale, chunks(q, k.shape[1], cu_seqlens, cu_seqlens_k), view)


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    def view(chunk: Chunk) -> _View:
        first = max(0, chunk.start - window_size + 1)
        distance = chunk.positions - torch.arange(first, chunk.stop, device=q.device)
        return slice(chunk.first_key + first, chunk.first_key + chunk.stop), (distance >= 0) & (distance < window_size)

    return _attend(q, k, v, scale, chunks(q, k.shape[1], cu_seqlens, cu_seqlens_k), view)


def gated_combine(branches: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
    first, *others = (widen(branch) * gate[..., None] for branch, gate in zip(branches, gates, strict=True))
    return sum(others, first).to(branches[0].dtype).contiguous()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_size: int,
    slots: int | None = None,
    window_size: int = 0,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the block lists that it used."""
    shared = (scale, cu_seqlens, cu_seqlens_k)
    branches, gates = [], []
    if g_cmp is not None:
        key_bounds = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
        keys, values = compress(k, block_size, key_bounds), compress(v, block_size, key_bounds)
        compressed, lse = compressed_attention(q, keys, values, k.shape[1], block_size, *shared)
        branches.append(compressed)
        gates.append(g_cmp)
        if block_indices is None and slots is not None:
            block_indices = select_blocks(q, keys, lse, k.shape[1], slots, block_size, block_counts, *shared)
    assert block_indices is not None
    branches.append(selected_attention(q, k, v, block_indices, block_size, slots, block_counts, *shared)[0])
    gates.append(q.new_ones(()) if g_slc is None else g_slc)
    if window_size > 0 and g_swa is not None:
        branches.append(window_attention(q, k, v, window_size, *shared)[0])
        gates.append(g_swa)
    return gated_combine(branches, gates), block_indices
