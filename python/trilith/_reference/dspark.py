"""DSpark's ops in plain PyTorch."""

import torch
from torch import Tensor

from trilith._reference.precision import widen


def markov_logits(
    base_logits: Tensor, previous_token_ids: Tensor, token_embedding: Tensor, projection_t: Tensor
) -> Tensor:
    known = ((previous_token_ids >= 0) & (previous_token_ids < len(token_embedding)))[:, None]
    rows = widen(token_embedding[torch.where(known[:, 0], previous_token_ids, 0)])
    correction = torch.where(known, rows, 0) @ widen(projection_t)
    return (widen(base_logits) + correction).to(base_logits.dtype).contiguous()
