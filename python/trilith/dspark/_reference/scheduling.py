"""DSpark's confidence head and schedulers in plain PyTorch. Survivals are float32, and what follows is float64."""

from itertools import accumulate

import torch
from torch import Tensor

from trilith._torch.precision import wide_type
from trilith.dspark._reference.drafting import rows_of


def confidence(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    anchor_ids: Tensor | None = None,
    tokens: Tensor | None = None,
    token_embedding: Tensor | None = None,
) -> Tensor:
    dtype = wide_type(hidden_states)
    features = hidden_states.to(dtype)
    if anchor_ids is not None and tokens is not None and token_embedding is not None:
        previous = torch.cat([anchor_ids[:, None], tokens[:, :-1]], 1)
        features = torch.cat([features, rows_of(token_embedding, previous).to(dtype)], 2)
    logits = features @ weight[0].to(dtype)
    return logits if bias is None else logits + bias.to(dtype)


def survivals(logits: Tensor, temperatures: Tensor | None, fixed_temperatures: tuple[float, ...] | None) -> Tensor:
    logits = logits.float()
    if temperatures is None:
        temperatures = logits.new_tensor(fixed_temperatures or 1.0)
    if not (temperatures > 0).all():
        raise ValueError(f"temperatures: found {temperatures.tolist()}, expected positive numbers")
    chances = (logits / temperatures).sigmoid().nan_to_num(0.0)
    return torch.cat(list(accumulate(torch.split(chances, 1, 1), torch.mul)), 1)  # cumprod would multiply in float64


def schedule(
    confidence_logits: Tensor,
    step_curve: Tensor,
    temperatures: Tensor | None = None,
    fixed_temperatures: tuple[float, ...] | None = None,
) -> tuple[Tensor, ...]:
    survival = survivals(confidence_logits, temperatures, fixed_temperatures)
    ordered, order = survival.flatten().double().sort(descending=True, stable=True)
    steps = step_curve[len(survival) :][: len(order) + 1].double()
    tokens_before = len(survival) + ordered.cumsum(0) - ordered
    gains = (ordered > 0) & (ordered * steps[1:] + tokens_before * steps.diff() > 0)
    lengths, count, tokens = _admit(survival, order, gains.cumprod(0).bool())
    return lengths, survival, count, tokens.float(), (tokens * steps[count]).float()


def allocate(
    confidence_logits: Tensor,
    budget: Tensor,
    temperatures: Tensor | None = None,
    fixed_temperatures: tuple[float, ...] | None = None,
    caps: Tensor | None = None,
) -> tuple[Tensor, ...]:
    survival = candidates = survivals(confidence_logits, temperatures, fixed_temperatures)
    if caps is not None:
        candidates = survival * (torch.arange(survival.shape[1], device=caps.device) < caps[:, None])
    ordered, order = candidates.flatten().sort(descending=True, stable=True)
    lengths, count, tokens = _admit(
        survival, order, (ordered > 0) & (torch.arange(len(order), device=order.device) < budget)
    )
    return lengths, survival, count, tokens.float()


def _admit(survival: Tensor, order: Tensor, taken: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    admitted = taken.scatter(0, order, taken).view(survival.shape)
    lengths = admitted.sum(1, dtype=torch.int32)
    return lengths, lengths.sum(dtype=torch.int32)[None], len(survival) + (survival.double() * admitted).sum()[None]
