"""How chosen blocks are judged against the float64 reference."""

import math
from typing import Any

import torch
from torch import Tensor

from trilith.nsa._reference import forward as nsa
from trilith.nsa._reference.chunks import chunks
from trilith.nsa._reference.views import entry_shape

_NEGLIGIBLE_IMPORTANCE = 1e-6


def selection_error(
    indices: Tensor,
    q: Tensor,
    pooled_keys: Tensor,
    key_length: int,
    block_size: int,
    block_counts: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    entry_length: int | None = None,
    stride: int | None = None,
    cu_entries: Tensor | None = None,
) -> float:
    """The largest relative shortfall of a chosen block's importance against the best choice of the same rank.

    Rounding may flip a near-tie, so lists are judged by score. All else is exact: the error is infinite unless each
    list has the right length and its forced blocks, and ascends with its unused slots last.
    """
    q, keys = q.detach().double(), pooled_keys.detach().double()
    entry_length, stride = entry_shape(block_size, entry_length, stride)
    shared = (scale, cu_seqlens, cu_seqlens_k)
    entries: dict[str, Any] = {"entry_length": entry_length, "stride": stride, "cu_entries": cu_entries}
    _, lse = nsa.compressed_attention(q, keys, keys[..., :1], key_length, block_size, *shared, **entries)
    best = nsa.select_blocks(q, keys, lse, key_length, indices.shape[3], block_size, block_counts, *shared, **entries)
    worst = 0.0
    for chunk in chunks(q, key_length, cu_seqlens, cu_seqlens_k, stride, cu_entries):
        found, expected = indices[:, chunk.rows].long(), best[:, chunk.rows].long()
        if found.numel() == 0:
            continue
        if not _same_form(found, expected, chunk.positions[..., None] // block_size):
            return math.inf
        importance = nsa.block_importance(q, keys, lse, chunk, block_size, scale, entry_length, stride)
        found, expected = _sorted_scores(importance, found), _sorted_scores(importance, expected)
        shortfall = (expected - found - _NEGLIGIBLE_IMPORTANCE) / expected.clamp(min=_NEGLIGIBLE_IMPORTANCE)
        worst = max(worst, float(shortfall.nan_to_num(math.inf).max()))
    return worst


def _same_form(found: Tensor, expected: Tensor, own: Tensor) -> bool:
    unused = expected < 0
    in_range = torch.where(unused, found == -1, (found >= 0) & (found <= own))
    ascending = unused[..., 1:] | (found[..., 1:] > found[..., :-1])
    forced = all(torch.equal((found == block).any(-1), (expected == block).any(-1)) for block in (0, own - 1, own))
    return bool(in_range.all() and ascending.all() and forced)


def _sorted_scores(importance: Tensor, lists: Tensor) -> Tensor:
    return importance.gather(3, lists.clamp(min=0)).masked_fill(lists < 0, 0).sort(-1).values
