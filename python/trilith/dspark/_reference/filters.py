"""top_k, top_p and min_p in plain PyTorch, by sorting."""

import math

import torch
from torch import Tensor

from trilith.dspark._reference.sampling import is_sampled, without_nan


def truncate(
    logits: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    filter_order: str = "top_k_first",
) -> Tensor:
    if temperature is None or (top_k is None and top_p is None and min_p is None):
        return logits
    ordered = without_nan(logits.detach().double()).sort(1, descending=True).values
    weights = ((ordered - ordered[:, :1]) / temperature[:, None]).exp()
    by_k = by_p = by_min = torch.ones_like(ordered, dtype=torch.bool)
    if top_k is not None:
        last = torch.where(top_k > 0, top_k, ordered.shape[1]).clamp(max=ordered.shape[1]).long() - 1
        by_k = ordered >= ordered.gather(1, last[:, None])
    if min_p is not None:
        by_min = ~(weights < min_p.clamp(max=1)[:, None])
    if top_p is not None:
        whole = weights * {"top_k_first": by_k, "joint": by_p, "min_p_first": by_k & by_min}[filter_order]
        by_p = (weights.cumsum(1) - weights < top_p[:, None] * whole.sum(1, keepdim=True)) | ~(top_p < 1)[:, None]
    cutoff = ordered.gather(1, ((by_k & by_p & by_min).sum(1, keepdim=True) - 1).clamp(min=0))
    applies = is_sampled(temperature)[:, None] & ordered[:, :1].isfinite()
    return torch.where(logits >= torch.where(applies, cutoff, -math.inf), logits, -math.inf).contiguous()
