"""DSpark's verification in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from trilith._torch.precision import widen
from trilith.dialect.dspark.constants import Stream
from trilith.dspark._reference.filters import truncate
from trilith.dspark._reference.sampling import Noise, exponential, is_sampled, masked, scores, without_nan


def _verified(draft_tokens: Tensor, lengths: Tensor | None) -> Tensor:
    requests, length = draft_tokens.shape
    return draft_tokens.new_full((requests,), length) if lengths is None else lengths.clamp(0, length)


def accept(
    draft_tokens: Tensor,
    target_tokens: Tensor,
    verification_lengths: Tensor | None = None,
    stop_token_ids: Tensor | None = None,
) -> tuple[Tensor, ...]:
    verified = _verified(draft_tokens, verification_lengths)
    matches = (draft_tokens == target_tokens[:, :-1]) & (draft_tokens >= 0)
    last = matched = matches.cumprod(1).sum(1).minimum(verified)
    if stop_token_ids is not None:
        last = (~torch.isin(target_tokens, stop_token_ids)).cumprod(1).sum(1).minimum(matched)
    accepted, positions = matched.minimum(last + 1), torch.arange(target_tokens.shape[1], device=last.device)
    emitted = torch.where(positions <= last[:, None], target_tokens, -1).to(draft_tokens.dtype).contiguous()
    return accepted.int(), emitted, (last + 1).int(), (verified - accepted).int()


def verify(
    draft_tokens: Tensor,
    target_logits: Tensor,
    lengths: Tensor | None = None,
    temperature: Tensor | None = None,
    seed: Tensor | None = None,
    draft_logits: Tensor | None = None,
    draft_temperature: Tensor | None = None,
    vocab_size: int | None = None,
    stop_token_ids: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    **filters: Any,
) -> tuple[Tensor, ...]:
    requests, verified, noise = len(draft_tokens), _verified(draft_tokens, lengths), Noise(seed, seeds, positions)
    rows = [truncate(row, temperature, **filters) for row in masked(widen(target_logits), vocab_size).unbind(1)]
    tokens = torch.stack(
        [scores(row, temperature, noise, at, Stream.TARGET).argmax(1) for at, row in enumerate(rows)], 1
    )
    if draft_logits is None or draft_temperature is None or temperature is None:
        return accept(draft_tokens, tokens, lengths, stop_token_ids)

    def distribution(logits: Tensor, temperature: Tensor) -> Tensor:
        return (without_nan(masked(logits.double(), vocab_size)) / temperature[:, None]).softmax(1)

    vocabulary = vocab_size or target_logits.shape[2]
    open_ = is_sampled(temperature) & is_sampled(draft_temperature)
    for position, token in enumerate(draft_tokens.unbind(1)):
        p, q = distribution(rows[position], temperature), distribution(draft_logits[:, position], draft_temperature)
        tested = open_ & (position < verified) & (token >= 0) & (token < vocabulary)
        ratio = (p / q).gather(1, torch.where(tested, token, 0).long()[:, None])
        open_ = tested & (exponential(noise, requests, position, Stream.ACCEPTANCE, 1).neg().exp() <= ratio)[:, 0]
        residual = (p - q.nan_to_num(0.0)).nan_to_num(0.0).clamp(min=0)
        best, resampled = (residual / exponential(noise, requests, position, Stream.RESIDUAL, p.shape[1])).max(1)
        tokens[:, position] = torch.where(
            open_, token, torch.where(tested & (best > 0), resampled, tokens[:, position])
        )
    return accept(draft_tokens, tokens, lengths, stop_token_ids)


def verify_packed(
    draft_tokens: Tensor, target_logits: Tensor, cu_seqlens: Tensor, lengths: Tensor | None = None, **options: Any
) -> tuple[Tensor, ...]:
    bounds = cu_seqlens.long().clamp(0, 2**31 - 1)
    rows = bounds[:-1, None] + torch.arange(draft_tokens.shape[1] + 1, device=bounds.device)
    padded = torch.nn.functional.pad(target_logits, (0, 0, 0, 1))[rows.clamp(max=len(target_logits))]
    lengths = _verified(draft_tokens, lengths).minimum(bounds.diff() - 1)
    accepted, emitted, counts, waste = verify(draft_tokens, padded, lengths, **options)
    return accepted, emitted.masked_fill(lengths[:, None] < 0, -1), counts.masked_fill(lengths < 0, 0), waste
