"""Which keys each branch of NSA shows to each query."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trilith.nsa._reference.chunks import Chunk, chunks


class View(NamedTuple):
    """A run of queries and their keys. The tensors broadcast to [batch, key heads, group, rows, keys]."""

    rows: slice
    keys: slice
    visible: Tensor
    bias: Tensor | None = None  # on the logits


def entry_shape(block_size: int, entry_length: int | None, stride: int | None) -> tuple[int, int]:
    """The length and stride of compressed entries, which by default are the blocks themselves."""
    length = block_size if entry_length is None else entry_length
    return length, length if stride is None else stride


def entries_within(tokens: int, entry_length: int, stride: int) -> int:
    return max(0, (tokens - entry_length) // stride + 1)


def entry_view(chunk: Chunk, k: Tensor, entry_length: int, stride: int) -> View:
    entries = torch.arange(entries_within(chunk.stop, entry_length, stride), device=k.device)
    needed = chunk.first_entry + len(entries)
    if len(entries) and needed > k.shape[1]:
        raise ValueError(f"k: found {k.shape[1]} pooled entries, expected at least {needed} for these cu_seqlens")
    return View(chunk.rows, slice(chunk.first_entry, needed), entries * stride + entry_length <= chunk.positions + 1)


def compressed_views(
    q: Tensor,
    k: Tensor,
    key_length: int,
    block_size: int,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    entry_length: int | None = None,
    stride: int | None = None,
    cu_entries: Tensor | None = None,
) -> Iterator[View]:
    entry_length, stride = entry_shape(block_size, entry_length, stride)
    for chunk in chunks(q, key_length, cu_seqlens, cu_seqlens_k, stride, cu_entries):
        yield entry_view(chunk, k, entry_length, stride)


def live_entries(lists: Tensor, block_counts: Tensor | None, chunk: Chunk) -> Tensor:
    if block_counts is None:
        return lists
    slots = torch.arange(lists.shape[3], device=lists.device)
    return lists.masked_fill(slots >= block_counts[:, chunk.rows, :, None], -1)


def without_repeats(lists: Tensor) -> Tensor:
    """With -1 in each slot that repeats an earlier one."""
    ordered, slots = lists.sort(dim=-1, stable=True)
    repeats = ordered.diff(prepend=ordered[..., :1] - 1) == 0
    return lists.scatter(-1, slots, ordered.masked_fill(repeats, -1))


def free_blocks(block_indices: Tensor, chunk: Chunk, block_size: int) -> tuple[Tensor, Tensor]:
    """The chunk's lists with 0 for each block that is forced or skipped, and which slots hold the others."""
    lists = without_repeats(block_indices[:, chunk.rows].long())
    free = (lists > 0) & (lists < chunk.positions[..., None] // block_size - 1)
    return lists * free, free


def selected_views(
    q: Tensor,
    k: Tensor,
    block_indices: Tensor,
    block_size: int,
    slots: int | None = None,
    block_counts: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    slot_bias: Tensor | None = None,
) -> Iterator[View]:
    """`slot_bias` is shaped like the lists, and goes on the logits of each listed block's tokens."""
    for chunk in chunks(q, k.shape[1], cu_seqlens, cu_seqlens_k):
        tokens = torch.arange(chunk.stop, device=q.device)
        blocks = -(-chunk.stop // block_size)
        lists = without_repeats(live_entries(block_indices[:, chunk.rows, :, :slots].long(), block_counts, chunk))
        lists = lists.masked_fill((lists < 0) | (lists > blocks), blocks)  # A spare column takes the junk.
        chosen = _by_token(torch.ones_like(lists, dtype=torch.bool), lists, tokens // block_size, blocks)
        bias = None if slot_bias is None else _by_token(slot_bias[:, chunk.rows], lists, tokens // block_size, blocks)
        keys = slice(chunk.first_key, chunk.first_key + chunk.stop)
        yield View(chunk.rows, keys, chosen & (tokens <= chunk.positions), bias)


def _by_token(by_slot: Tensor, lists: Tensor, block_of_token: Tensor, blocks: int) -> Tensor:
    by_block = by_slot.new_zeros(*lists.shape[:3], blocks + 1).scatter(3, lists, by_slot)
    return by_block[..., block_of_token].transpose(1, 2)[:, :, None]


def window_views(
    q: Tensor, k: Tensor, window_size: int, cu_seqlens: Tensor | None = None, cu_seqlens_k: Tensor | None = None
) -> Iterator[View]:
    for chunk in chunks(q, k.shape[1], cu_seqlens, cu_seqlens_k):
        first = max(0, chunk.start - window_size + 1)
        distance = chunk.positions - torch.arange(first, chunk.stop, device=q.device)
        keys = slice(chunk.first_key + first, chunk.first_key + chunk.stop)
        yield View(chunk.rows, keys, (distance >= 0) & (distance < window_size))
