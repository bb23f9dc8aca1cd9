"""Qwen4's layer of n-gram embeddings, whose dilated convolution would run from one packed sequence into the next."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trilith._integrations.transformers import packing


def ngram_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It stays transformers' own, but takes packed sequences one at a time."""

    def forward(
        layer: Any, hidden_states: Tensor, input_ids: Tensor, cache: Any, conv_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        cu_seqlens = packing.boundaries(hidden_states, kwargs)
        others = {name: value for name, value in kwargs.items() if name not in packing.KEYWORDS}
        batch, length = input_ids.shape
        if cu_seqlens is None or (batch == 1 and len(cu_seqlens) == 2):
            return original(layer, hidden_states, input_ids, cache, conv_mask, **others)
        mask = torch.ones_like(input_ids, dtype=torch.bool) if conv_mask is None else conv_mask.bool()
        if cache is not None:  # It is given each row's last sequence, with the tokens before that as padding.
            packing.check_cache(cache, layer.layer_idx, cu_seqlens, batch)
            starts = cu_seqlens[packing.last_sequences(cu_seqlens, batch, length)]
            kept = mask & (torch.arange(batch * length, device=mask.device).view(batch, length) >= starts[:, None])
            ids = input_ids.where(kept, layer.ple_embedding.eos_token_id)
            whole_rows = original(layer, hidden_states, ids, cache, kept, **others)
            if not (starts % length).any():
                return whole_rows
        x, ids, mask = (each.flatten(0, 1)[None] for each in (hidden_states, input_ids, mask))
        runs = [slice(*edges) for edges in pairwise(sorted({0, *cu_seqlens.tolist(), batch * length}))]
        outputs = [original(layer, x[:, run], ids[:, run], None, mask[:, run], **others) for run in runs]
        return torch.cat(outputs, 1).view(batch, length, -1)

    return forward
