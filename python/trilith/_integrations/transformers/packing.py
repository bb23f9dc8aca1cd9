"""Packed sequences, in the forms that transformers takes. Their boundaries count tokens through the whole batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trilith._torch.checks import mismatch, tensor

_BOUNDARIES = ("cu_seq_lens_q", "cu_seqlens")  # transformers' name, and FLA's, which its KDA models pass on
KEYWORDS = (*_BOUNDARIES, "seq_idx")


def boundaries(x: Tensor, keywords: Mapping[str, Any]) -> Tensor | None:
    """None if each row of the hidden states is one sequence."""
    batch, length = x.shape[:2]
    if length == 1:  # `generate` repeats the prompt's keywords at each step.
        return None
    for name in _BOUNDARIES:
        if keywords.get(name) is not None:
            given = tensor(name, keywords[name])
            if batch > 1 and not torch.compiler.is_compiling() and given[-1] != batch * length:
                expected = f"{batch * length}, for {batch} rows of {length} tokens"
                raise ValueError(mismatch(name, f"the last boundary {int(given[-1])}", expected))
            return given.to(x.device)
    if keywords.get("seq_idx") is None:
        return None
    numbers = tensor("seq_idx", keywords["seq_idx"]).to(x.device)
    if numbers.shape != (batch, length):
        raise ValueError(mismatch("seq_idx", f"shape {list(numbers.shape)}", f"{[batch, length]} like the tokens"))
    return _cut(numbers.diff() != 0)


def restarts(position_ids: Tensor, batch: int) -> Tensor | None:
    """The boundaries at which the positions stop rising, or None if they never do."""
    if position_ids.dim() == 3 and len(position_ids) == 4:  # Qwen's place in the text, and three in an image
        position_ids = position_ids[0]
    if position_ids.dim() != 2 or position_ids.shape[1] < 2:
        return None
    is_cut = position_ids.diff() <= 0
    return _cut(is_cut.expand(batch, -1)) if torch.compiler.is_compiling() or is_cut.any() else None


def _cut(is_cut: Tensor) -> Tensor:
    """The boundaries of rows that are cut between these neighbours, [B, T - 1]."""
    ends = pad(is_cut, (0, 1), value=True).flatten().nonzero()[:, 0] + 1
    torch._check(ends.shape[0] >= is_cut.shape[0])  # type: ignore[no-untyped-call]  # A trace cannot count them.
    return pad(ends, (1, 0)).int()


def last_sequences(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    """The number of the sequence that ends each row, from which a cache goes on."""
    ends = torch.arange(1, batch + 1, device=cu_seqlens.device) * length
    return torch.searchsorted(cu_seqlens[1:], ends.minimum(cu_seqlens[-1]))


def check_cache(cache: Any, index: int, cu_seqlens: Tensor, batch: int) -> None:
    """A cache has one state for each row, and does not say which of several sequences that is for."""
    if cache.is_recording_past(index):
        raise ValueError(mismatch("cache", "one that records its past", "one that does not, beside packed sequences"))
    if cache.has_previous_state(index, state_idx=0) and len(cu_seqlens) - 1 != batch:
        found = f"earlier tokens of {batch} sequences"
        raise ValueError(mismatch("cache", found, f"none, since the call packs {len(cu_seqlens) - 1} sequences"))
