"""DSpark's Markov correction and draft loop in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from trilith._torch.precision import wide_type, widen
from trilith.dialect.dspark.constants import Stream
from trilith.dspark._reference.filters import truncate
from trilith.dspark._reference.sampling import Noise, masked, scores


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """Zeros for an id outside the table."""
    known = (ids >= 0) & (ids < len(table))
    return torch.where(known[..., None], table[torch.where(known, ids, 0)], 0)


def embed(token_ids: Tensor, token_embedding: Tensor) -> Tensor:
    return rows_of(token_embedding, token_ids)


def stack(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts, 1)


def head(
    embedding: Tensor,
    hidden_states: Tensor,
    state: Tensor | None,
    head_weight: Tensor,
    head_bias: Tensor,
    recurrent: bool,
) -> list[Tensor]:
    """One position's latent, rounded as it is on its way to the product, and an rnn head's next state."""

    def linear(*inputs: Tensor) -> Tensor:
        joined = torch.cat([widen(each) for each in inputs], 1)
        return torch.nn.functional.linear(joined, widen(head_weight), widen(head_bias))

    if not recurrent:
        return [(embedding * linear(hidden_states, embedding).sigmoid()).to(embedding.dtype)]
    state = torch.zeros_like(widen(embedding)) if state is None else state
    keep, fresh, output = linear(state, embedding, hidden_states).chunk(3, 1)
    return [output.tanh().to(embedding.dtype), torch.lerp(fresh.tanh(), state, keep.sigmoid())]


def project(latent: Tensor, projection_t: Tensor) -> Tensor:
    return widen(latent) @ widen(projection_t)


def add(base_logits: Tensor, correction: Tensor, position: int, vocab_size: int | None = None) -> Tensor:
    base = widen(base_logits[:, position])
    return masked(base + correction.to(base.dtype), vocab_size).contiguous()


def pick(
    logits: Tensor,
    position: int,
    temperature: Tensor | None = None,
    seed: Tensor | None = None,
    d2t: Tensor | None = None,
    input_vocab_size: int | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    columns = scores(logits, temperature, Noise(seed, seeds, positions), position, Stream.DRAFT).argmax(1)
    return columns if d2t is None or not input_vocab_size else (columns + d2t[columns]).clamp(0, input_vocab_size - 1)


def markov_logits(
    base_logits: Tensor, previous_token_ids: Tensor, token_embedding: Tensor, projection_t: Tensor
) -> Tensor:
    correction = project(rows_of(token_embedding, previous_token_ids), projection_t)
    return (widen(base_logits) + correction).to(base_logits.dtype).contiguous()


def draft(
    base_logits: Tensor,
    anchor_ids: Tensor,
    token_embedding: Tensor,
    projection_t: Tensor,
    temperature: Tensor | None = None,
    seed: Tensor | None = None,
    d2t: Tensor | None = None,
    vocab_size: int | None = None,
    hidden_states: Tensor | None = None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    joint_weight: Tensor | None = None,
    joint_bias: Tensor | None = None,
    return_logits: bool = False,
    return_embeddings: bool = False,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    **filters: Any,
) -> list[Tensor]:
    (requests, length, _), projection = base_logits.shape, widen(projection_t)
    tokens = anchor_ids.new_empty(requests, length)
    logits = base_logits.new_empty(base_logits.shape, dtype=wide_type(base_logits))
    embeddings = token_embedding.new_empty(requests, length, len(projection))
    recurrent = joint_weight is not None
    weight, bias = (joint_weight, joint_bias) if recurrent else (gate_weight, gate_bias)

    previous, state = anchor_ids, None
    for position in range(length):
        embeddings[:, position] = latent = rows_of(token_embedding, previous)
        if hidden_states is not None and weight is not None and bias is not None:
            found = head(latent, hidden_states[:, position], state, weight, bias, recurrent)
            latent, state = found[0], found[1] if recurrent else None
        row = add(base_logits, project(latent, projection), position, vocab_size)
        logits[:, position] = row = truncate(row, temperature, **filters)
        previous = pick(row, position, temperature, seed, d2t, len(token_embedding), seeds, positions)
        tokens[:, position] = previous
    return [tokens, *[logits] * return_logits, *[embeddings] * return_embeddings]
