"""Qwen4's layer of n-gram embeddings, whose dilated convolution would run from one packed sequence into the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trilith._integrations.transformers import packing


def ngram_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It stays transformers' own, but gets packed sequences with as much padding between them as it looks back."""

    def forward(
        layer: Any, hidden_states: Tensor, input_ids: Tensor, cache: Any, conv_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        cu_seqlens = packing.boundaries(hidden_states, kwargs)
        others = {name: value for name, value in kwargs.items() if name not in packing.KEYWORDS}
        batch, length = input_ids.shape
        if cu_seqlens is not None and cache is not None:
            packing.check_cache(cache, layer.layer_idx, cu_seqlens, batch)
        if cu_seqlens is None or (cache is not None and cache.has_previous_state(layer.layer_idx, state_idx=1)):
            return original(layer, hidden_states, input_ids, cache, conv_mask, **others)  # Each row is one sequence.
        mask = torch.ones_like(input_ids, dtype=torch.bool) if conv_mask is None else conv_mask.bool()
        tokens, end_id = torch.arange(batch * length, device=mask.device), layer.ple_embedding.eos_token_id
        if cache is not None:  # It is given each row's last sequence, with the tokens before that as padding.
            starts = cu_seqlens[packing.last_sequences(cu_seqlens, batch, length)]
            kept = mask & (tokens.view(batch, length) >= starts[:, None])
            original(layer, hidden_states, input_ids.where(kept, end_id), cache, kept, **others)
        gap = max(layer.short_conv_state_len, 1)  # One end token stops an n-gram.
        places = tokens + gap * torch.searchsorted(cu_seqlens[1:], tokens, right=True)

        def spread(x: Tensor, padding: int) -> Tensor:
            row = x.new_full((batch * length + gap * cu_seqlens.shape[0], *x.shape[2:]), padding)
            return row.index_copy(0, places, x.flatten(0, 1))[None]

        output = original(layer, spread(hidden_states, 0), spread(input_ids, end_id), None, spread(mask, 0), **others)
        return output[0, places].view(batch, length, -1)

    return forward
