"""The two steps of the straight-through estimator, by the formulas that the kernels use."""

from typing import Any

import torch
from torch import Tensor

from trilith._torch.precision import widen
from trilith.nsa._reference import views
from trilith.nsa._reference.chunks import Chunk, chunks
from trilith.nsa._reference.forward import probabilities, scale_of


def block_weights_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention: Tensor,
    lse: Tensor,
    d_output: Tensor,
    block_indices: Tensor,
    block_size: int,
    gate: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:
    d_attention = widen(d_output) if gate is None else widen(d_output) * gate[..., None]
    delta = (d_attention * widen(attention)).sum(-1)
    d_attention, delta = (_by_group(each, k) for each in (d_attention, delta))
    d_weights, bounds = lse.new_zeros(block_indices.shape), (cu_seqlens, cu_seqlens_k)
    selections = views.selected_views(q, k, block_indices, block_size, None, None, *bounds)
    for chunk, view in zip(chunks(q, k.shape[1], *bounds), selections, strict=True):
        d_probabilities = torch.einsum("bihgd,bjhd->bhgij", d_attention[:, view.rows], widen(v[:, view.keys]))
        d_probabilities -= delta[:, view.rows].permute(0, 2, 3, 1)[..., None]
        by_token = (probabilities(q, k, lse, scale, view) * d_probabilities).sum(2).transpose(1, 2)
        lists, free = views.free_blocks(block_indices, chunk, block_size)
        blocks = torch.arange(chunk.stop, device=q.device) // block_size
        by_block = _zero_for_each_block(by_token, chunk, block_size).index_add(3, blocks, by_token)
        d_weights[:, chunk.rows] = by_block.gather(3, lists) * free
    return d_weights


def importance_backward(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    block_indices: Tensor,
    d_weights: Tensor,
    key_length: int,
    block_size: int,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_entries: Tensor | None = None,
    **entries: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and the gradient of `lse`. `entries` are `entry_length` and `stride`."""
    length, stride = views.entry_shape(block_size, entries.get("entry_length"), entries.get("stride"))
    queries, (dq, dk, d_lse) = _by_group(widen(q), k), (lse.new_zeros(each.shape) for each in (q, k, lse))
    for chunk in chunks(q, key_length, cu_seqlens, cu_seqlens_k, stride, cu_entries):
        view = views.entry_view(chunk, k, length, stride)
        lists, free = views.free_blocks(block_indices, chunk, block_size)
        pulls = d_weights[:, chunk.rows] * free / queries.shape[3]
        by_block = _zero_for_each_block(pulls, chunk, block_size).scatter_add(3, lists, pulls)
        starts = torch.arange(view.visible.shape[-1], device=q.device) * stride
        by_stride = by_block[..., (starts[:, None] + torch.arange(0, length, stride, device=q.device)) // block_size]
        d_logits = probabilities(q, k, lse, scale, view) * by_stride.sum(-1).transpose(1, 2)[:, :, None]
        dq[:, view.rows] = torch.einsum("bhgij,bjhd->bihgd", d_logits, widen(k[:, view.keys])).flatten(2, 3)
        dk[:, view.keys] += torch.einsum("bhgij,bihgd->bjhd", d_logits, queries[:, view.rows])
        d_lse[:, view.rows] = -torch.einsum("bhgij->bihg", d_logits).flatten(2, 3)
    return (dq * scale_of(q, scale)).to(q.dtype), (dk * scale_of(q, scale)).to(k.dtype), d_lse


def _by_group(by_head: Tensor, k: Tensor) -> Tensor:
    return torch.unflatten(by_head, 2, (k.shape[2], by_head.shape[2] // k.shape[2]))


def _zero_for_each_block(like: Tensor, chunk: Chunk, block_size: int) -> Tensor:
    return like.new_zeros(*like.shape[:3], chunk.stop // block_size + 1)
