"""The draft loop's step on a part of the vocabulary, in plain PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from trilith.dialect.dspark.constants import LAST_COLUMN, Stream
from trilith.dspark._reference.drafting import add, project
from trilith.dspark._reference.sampling import Noise, scores


def nominate(
    base_logits: Tensor,
    latent: Tensor,
    projection_t: Tensor,
    position: int,
    first_column: int,
    vocab_size: int,
    temperature: Tensor | None = None,
    seed: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    return_logits: bool = False,
) -> list[Tensor]:
    logits = add(base_logits, project(latent, projection_t), position, vocab_size - first_column)
    in_place = pad(logits, (first_column, 0), value=-math.inf)  # The noise goes by the column's number in the whole.
    noise = Noise(seed, seeds, positions)
    top, column = scores(in_place, temperature, noise, position, Stream.DRAFT)[:, first_column:].max(1)
    bits = (top.float() + 0.0).view(torch.int32).long()  # -0 ties with +0
    keys = torch.where(bits < 0, ~bits, bits + 2**31) << 31 | LAST_COLUMN - first_column - column
    return [keys, *[logits] * return_logits]


def column_of(keys: Tensor) -> Tensor:
    return ~keys & LAST_COLUMN
