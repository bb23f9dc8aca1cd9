"""The three steps of a round, in the forms that SGLang gives and takes. None reads a tensor on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith import dspark


class Accepted(NamedTuple):
    drafts: Tensor  # how many of each request's
    next_tokens: Tensor  # the target's own, after those
    beyond_limit: Tensor  # how many more would have been accepted, had they been scheduled


def schedule(confidence: Tensor, budget: int) -> Tensor:
    """How many tokens of each request the target runs: its anchor, and its share of `budget` drafts.

    `confidence` is [requests, drafts], and holds probabilities.
    """
    return dspark.allocate(confidence.float().logit(), max(budget, 0)).lengths.int() + 1


def accept(candidates: Tensor, target_logits: Tensor, limits: Tensor | None, **sampling: Any) -> Accepted:
    """`candidates` has each request's anchor and drafts, and the logits have a row for each of those.

    `limits` is what `schedule` gave, or 0 for padding. SGLang learns from the drafts past it too, so all are verified.
    Every token that this emits has the target's distribution, so the list may be cut anywhere.
    """
    result = dspark.verify(candidates[:, 1:], torch.unflatten(target_logits, 0, candidates.shape), **sampling)
    possible = result.accepted_lengths.int()
    drafts = possible if limits is None else torch.minimum(possible, limits.int() - 1).clamp(min=0)
    next_tokens = result.emitted_tokens.gather(1, drafts[:, None].long())[:, 0]
    return Accepted(drafts, next_tokens.long(), possible - drafts)
