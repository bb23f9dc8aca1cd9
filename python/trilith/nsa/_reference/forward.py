"""Native Sparse Attention in plain PyTorch: every branch is dense attention under a mask."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith._torch.precision import widen
from trilith.nsa._reference import views
from trilith.nsa._reference.chunks import Chunk, chunks, spans
from trilith.nsa._reference.piecewise import Piece, piecewise


def scale_of(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


def _logits(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    grouped = torch.unflatten(widen(q), 2, (k.shape[2], q.shape[2] // k.shape[2]))
    return torch.einsum("bihgd,bjhd->bhgij", grouped, widen(k)) * scale_of(q, scale)


def _attend(
    parts: Callable[..., Iterable[views.View]], q: Tensor, k: Tensor, v: Tensor, scale: float | None, **visibility: Any
) -> tuple[Tensor, Tensor]:
    """`visibility` is the rest of the arguments of `parts`."""
    wide = {"q": widen(q), "k": widen(k), "v": widen(v)}
    blanks = wide["q"].new_zeros(*q.shape[:3], v.shape[3]), wide["q"].new_full(q.shape[:3], -math.inf)
    output, lse = piecewise(partial(_attention_pieces, parts, scale), blanks, **wide, **visibility)
    return output.to(q.dtype), lse


def _attention_pieces(
    parts: Callable[..., Iterable[views.View]], scale: float | None, q: Tensor, k: Tensor, v: Tensor, **visibility: Any
) -> Iterator[Piece]:
    for rows, keys, visible, bias in parts(q, k, **visibility):
        empty = ~visible.any(-1, keepdim=True)
        # An empty row keeps its logits until the end: a softmax of nothing but -inf would have a NaN gradient.
        logits = _logits(q[:, rows], k[:, keys], scale).masked_fill(~(visible | empty), -math.inf)
        if bias is not None:
            logits = logits + bias
        weights = logits.softmax(-1).masked_fill(empty, 0)
        output = torch.einsum("bhgij,bjhd->bihgd", weights, v[:, keys]).flatten(2, 3)
        lse = logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
        yield rows, (output, lse.flatten(1, 2).transpose(1, 2))


def probabilities(q: Tensor, k: Tensor, lse: Tensor, scale: float | None, view: views.View) -> Tensor:
    """[batch, key heads, group, rows, keys], from a branch's log-sum-exp."""
    logits = _logits(q[:, view.rows], k[:, view.keys], scale)
    row_lse = lse[:, view.rows].transpose(1, 2).reshape(*logits.shape[:4], 1)
    return (logits - row_lse).masked_fill(~view.visible, -math.inf).exp()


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
    **entries: Any,
) -> tuple[Tensor, Tensor]:
    """`entries` are `entry_length`, `stride` and `cu_entries`, here and below."""
    sizes = {"key_length": key_length, "block_size": block_size, "cu_seqlens": cu_seqlens, "cu_seqlens_k": cu_seqlens_k}
    return _attend(views.compressed_views, q, k, v, scale, **sizes, **entries)


def block_importance(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    chunk: Chunk,
    block_size: int,
    scale: float | None,
    entry_length: int | None = None,
    stride: int | None = None,
) -> Tensor:
    """[batch, rows, key heads, blocks]: a group's summed probabilities, for every block that a row may choose."""
    entry_length, stride = views.entry_shape(block_size, entry_length, stride)
    by_entry = probabilities(q, k, lse, scale, views.entry_view(chunk, k, entry_length, stride)).sum(2).transpose(1, 2)
    importance = by_entry.new_zeros(*by_entry.shape[:3], -(-chunk.stop // block_size))
    starts = torch.arange(by_entry.shape[3], device=q.device) * stride
    for offset in range(0, entry_length, stride):  # Each stride of an entry counts once for the block that holds it.
        importance = importance.index_add(3, (starts + offset) // block_size, by_entry)
    return importance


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
    entry_length: int | None = None,
    stride: int | None = None,
    cu_entries: Tensor | None = None,
) -> Tensor:
    entry_length, stride = views.entry_shape(block_size, entry_length, stride)
    indices = q.new_full((*q.shape[:2], k.shape[2], slots), -1, dtype=torch.int32)
    for chunk in chunks(q, key_length, cu_seqlens, cu_seqlens_k, stride, cu_entries):
        importance = block_importance(q, k, lse, chunk, block_size, scale, entry_length, stride)
        best = rank_blocks(importance, chunk.positions[..., None] // block_size)[..., :slots]
        best = views.live_entries(best, block_counts, chunk)
        ascending = best.masked_fill(best < 0, key_length).sort(-1).values
        indices[:, chunk.rows, :, : best.shape[3]] = ascending.masked_fill(ascending == key_length, -1)
    return indices


def straight_through_bias(q: Tensor, k: Tensor, lse: Tensor, block_indices: Tensor, **rest: Any) -> Tensor:
    """Zeros shaped like the lists, whose gradient is that of each freely chosen block's mean probability."""
    tensors = {"q": widen(q), "k": widen(k), "lse": lse, "block_indices": block_indices}
    (shares,) = piecewise(_share_pieces, [lse.new_zeros(block_indices.shape)], **tensors, **rest)
    return shares - shares.detach()


def _share_pieces(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    block_indices: Tensor,
    key_length: int,
    block_size: int,
    scale: float | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_k: Tensor | None,
    entry_length: int | None = None,
    stride: int | None = None,
    cu_entries: Tensor | None = None,
) -> Iterator[Piece]:
    entry_length, stride = views.entry_shape(block_size, entry_length, stride)
    for chunk in chunks(q, key_length, cu_seqlens, cu_seqlens_k, stride, cu_entries):
        importance = block_importance(q, k, lse, chunk, block_size, scale, entry_length, stride)
        lists, free = views.free_blocks(block_indices, chunk, block_size)
        yield chunk.rows, [importance.gather(3, lists) * free * (k.shape[2] / q.shape[2])]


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
    slot_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    lists = {"block_indices": block_indices, "slots": slots, "block_counts": block_counts, "slot_bias": slot_bias}
    sizes = {"block_size": block_size, "cu_seqlens": cu_seqlens, "cu_seqlens_k": cu_seqlens_k}
    return _attend(views.selected_views, q, k, v, scale, **lists, **sizes)


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    sizes = {"window_size": window_size, "cu_seqlens": cu_seqlens, "cu_seqlens_k": cu_seqlens_k}
    return _attend(views.window_views, q, k, v, scale, **sizes)


def gated_combine(branches: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
    first, *others = (widen(branch) * gate[..., None] for branch, gate in zip(branches, gates, strict=True))
    return sum(others, first).to(branches[0].dtype).contiguous()


def _whole(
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
    k_cmp: Tensor | None = None,
    v_cmp: Tensor | None = None,
    k_swa: Tensor | None = None,
    v_swa: Tensor | None = None,
    straight_through: bool = False,
    **entries: Any,
) -> dict[str, Tensor]:
    """The lists, and the tensors of `nsa.saving_attention`. Each branch's keys and values default to `k` and `v`."""
    shared, length = (scale, cu_seqlens, cu_seqlens_k), k.shape[1]
    saved: dict[str, Tensor] = {}
    gates, bias = {}, None
    if g_cmp is not None:
        if k_cmp is None or v_cmp is None:
            key_bounds = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
            k_cmp, v_cmp = compress(k, block_size, key_bounds), compress(v, block_size, key_bounds)
            saved |= {"k_pooled": k_cmp, "v_pooled": v_cmp}
        saved["o_cmp"], lse = compressed_attention(q, k_cmp, v_cmp, length, block_size, *shared, **entries)
        saved["lse_cmp"], gates["o_cmp"] = lse, g_cmp
        if block_indices is None and slots is not None:
            block_indices = select_blocks(q, k_cmp, lse, length, slots, block_size, block_counts, *shared, **entries)
        if straight_through and block_indices is not None:
            sizes = dict(key_length=length, block_size=block_size, cu_seqlens=cu_seqlens, cu_seqlens_k=cu_seqlens_k)
            bias = straight_through_bias(q, k_cmp, lse, block_indices, scale=scale, **sizes, **entries)
    assert block_indices is not None
    gates["o_slc"] = q.new_ones(()) if g_slc is None else g_slc
    if window_size > 0 and g_swa is not None:
        keys, values = (k, v) if k_swa is None or v_swa is None else (k_swa, v_swa)
        saved["o_swa"], saved["lse_swa"] = window_attention(q, keys, values, window_size, *shared)
        gates["o_swa"] = g_swa
    lists = (block_indices, block_size, slots, block_counts)
    saved["o_slc"], saved["lse_slc"] = selected_attention(q, k, v, *lists, *shared, bias)
    output = gated_combine([saved[name] for name in gates], list(gates.values()))
    if len(gates) == 1 and g_slc is None:
        del saved["o_slc"]  # It is the output.
    return {"output": output, "indices": block_indices} | saved


def attention(*arguments: Any, **fields: Any) -> tuple[Tensor, Tensor]:
    """The output, and the block lists that it used."""
    results = _whole(*arguments, **fields)
    return results["output"], results["indices"]


def attention_with_indices(**fields: Any) -> Tensor:
    return _whole(**fields)["output"]


def saving_attention(**fields: Any) -> list[Tensor]:
    return [each for name, each in _whole(**fields).items() if name != "indices" or fields["block_indices"] is None]
