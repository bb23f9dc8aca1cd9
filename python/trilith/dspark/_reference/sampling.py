"""Gumbel sampling with the same random bits as the kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trilith.dialect.dspark import constants
from trilith.dialect.dspark.constants import Stream

_WORD = 2**32 - 1


def _mix(word: Tensor, key: Tensor | int = 0) -> Tensor:
    word = word & _WORD
    word = (word ^ word >> 16) * constants.FIRST_MULTIPLIER & _WORD
    word = (word ^ word >> 15 ^ key) * constants.SECOND_MULTIPLIER & _WORD
    return word ^ word >> 16


class Noise(NamedTuple):
    """The operands that decide a call's random numbers."""

    seed: Tensor | None = None
    seeds: Tensor | None = None
    positions: Tensor | None = None


def exponential(noise: Noise, requests: int, position: int, stream: Stream, tokens: int) -> Tensor:
    """[requests, tokens] draws from the exponential distribution, in float64."""
    seed = noise.seed if noise.seeds is None else noise.seeds[:, None]
    assert seed is not None
    first, second = seed.long() & _WORD, seed.long() >> 32 & _WORD
    start = first.new_zeros(1) if noise.positions is None else noise.positions[:, None].long()
    place, second = (start + position, second) if stream == Stream.TARGET else (position, second ^ _mix(start))
    number = torch.arange(requests, device=seed.device)[:, None] if noise.seeds is None else 0
    for word in (place * len(Stream) + int(stream), number):
        first = _mix(first + constants.GOLDEN_RATIO + _mix(second ^ word))
        second = _mix(second + first)
    bits = _mix(torch.arange(tokens, device=seed.device) * constants.GOLDEN_RATIO + first, second)
    return -torch.log1p(-((bits >> 1).double() + 0.5) * constants.UNIFORM_STEP)


def is_sampled(temperature: Tensor) -> Tensor:
    return temperature >= constants.LEAST_TEMPERATURE


def masked(logits: Tensor, vocab_size: int | None) -> Tensor:
    """With -inf in the columns that are padding."""
    columns = torch.arange(logits.shape[-1], device=logits.device)
    return logits if vocab_size is None else torch.where(columns < vocab_size, logits, -math.inf)


def without_nan(scores: Tensor) -> Tensor:
    return torch.where(scores.isnan(), -math.inf, scores)


def scores(logits: Tensor, temperature: Tensor | None, noise: Noise, position: int, stream: Stream) -> Tensor:
    """What each row of [requests, vocabulary] logits takes the argmax of."""
    if temperature is not None:
        draws = exponential(noise, len(logits), position, stream, logits.shape[1]).log()
        logits = logits - torch.where(is_sampled(temperature), temperature, 0)[:, None] * draws
    return without_nan(logits)
