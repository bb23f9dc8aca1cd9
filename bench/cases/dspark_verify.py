"""Sampled verification with top-k and top-p, beside the same call without them, and a version in PyTorch."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bench.case import HALF_BYTES, TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.timers import COLD_L2, GRAPH
from trilith.dspark import verify

_LENGTH, _TEMPERATURE, _TOP_K, _TOP_P = 7, 0.8, 50, 0.9
_SPREAD, _DISAGREEMENT = 4.5, 0.4  # of the target's logits, and of the draft's from them
_ROUNDING = 1e-3  # of a sum of chances, by which a token at the edge of top-p may fall on either side
_DEVIATIONS = 5.0


class Inputs(NamedTuple):
    draft_tokens: Tensor  # drawn from the draft's logits, with no filter, as the engines do
    draft_logits: Tensor
    target_logits: Tensor


def _inputs(requests: int, vocabulary: int, draw: Draw) -> Inputs:
    target = _SPREAD * draw.normal(requests, _LENGTH + 1, vocabulary)
    draft = target[:, :-1] + _DISAGREEMENT * draw.normal(requests, _LENGTH, vocabulary)
    gumbel = -(-torch.special.log_ndtr(draw.normal(*draft.shape, dtype=torch.float32))).log()
    return Inputs((draft.float() / _TEMPERATURE + gumbel).argmax(2), draft, target)


def _chances(logits: Tensor, top_p: float | None = None) -> Tensor:
    """In float64. With `top_p` both filters apply, and the tokens that tie with the last one kept are kept."""
    chances = (logits.double() / _TEMPERATURE).softmax(2)
    if top_p is not None:
        best = chances.topk(_TOP_K).values
        least = best.where(best.cumsum(2) - best < top_p, torch.inf).amin(2, keepdim=True)
        chances = chances.where(chances >= least, 0)
    return chances / chances.sum(2, keepdim=True)


def _at(values: Tensor, tokens: Tensor) -> Tensor:
    return values[:, : tokens.shape[1]].gather(2, tokens[..., None].clamp(min=0))[..., 0]


def _deviations(surprises: Tensor, variances: Tensor, counted: Tensor) -> Error:
    return Error(float(surprises[counted].sum().abs() / variances[counted].sum().sqrt()), _DEVIATIONS)


def _errors(x: Inputs, filtered: bool, results: tuple[Tensor, ...]) -> dict[str, Error]:
    """Emitted tokens must be possible and score as the target's own do. Drafts must be accepted as often as is due."""
    accepted, tokens = results[0][:, None], results[1]
    positions = torch.arange(_LENGTH + 1, device=tokens.device)
    emitted, kept, logits = positions <= accepted, positions[:-1] < accepted, x.target_logits.double()
    chances, possible = (_chances(logits, _TOP_P + slack if filtered else None) for slack in (0, _ROUNDING))
    wrong = ((tokens >= 0) != emitted) | emitted & (_at(possible, tokens) == 0)
    wrong[:, :-1] |= kept & (tokens[:, :-1] != x.draft_tokens)
    mean = (chances * logits).sum(2)
    due = (_at(chances, x.draft_tokens) / _at(_chances(x.draft_logits), x.draft_tokens)).clamp(max=1)
    return {
        "wrong tokens": Error(float(wrong.sum()), 0),
        "scores": _deviations(_at(logits, tokens) - mean, (chances * logits.square()).sum(2) - mean.square(), emitted),
        "acceptance": _deviations(kept.double() - due, due * (1 - due), emitted[:, :-1]),
    }


def _trilith(filtered: bool, x: Inputs) -> Trial:
    """As SGLang gives them, the settings are tensors with an entry for each request."""
    each = partial(x.draft_tokens.new_full, x.draft_tokens.shape[:1])
    settings: dict[str, Any] = {
        "temperature": each(_TEMPERATURE, dtype=torch.float32),
        "seed": x.draft_tokens.new_ones(1),
    }
    if filtered:
        settings |= {"top_k": each(_TOP_K, dtype=torch.int32), "top_p": each(_TOP_P, dtype=torch.float32)}
        settings |= {"filter_order": "joint"}
    run = partial(verify, x.draft_tokens, x.target_logits, draft_logits=x.draft_logits, **settings)
    return Trial(run, partial(_errors, x, filtered))


def _pytorch(x: Inputs) -> Trial:
    """It knows top-k on the host, so it sorts nothing, and works on the candidates alone."""
    requests, positions = (torch.arange(size, device=x.draft_tokens.device) for size in x.target_logits.shape[:2])

    def run() -> tuple[Tensor, Tensor]:
        target, draft = ((logits.float() / _TEMPERATURE).softmax(2) for logits in (x.target_logits, x.draft_logits))
        best, candidates = target.topk(_TOP_K)
        best = best.where(best.cumsum(2) - best < _TOP_P, 0)
        best /= best.sum(2, keepdim=True)
        ratios = (best[:, :-1] * (candidates[:, :-1] == x.draft_tokens[..., None])).sum(2) / _at(draft, x.draft_tokens)
        accepted = (torch.rand_like(ratios) < ratios).cumprod(1).sum(1)
        residual = (best - pad(draft.gather(2, candidates[:, :-1]), (0, 0, 0, 1))).relu()[requests, accepted]
        last = candidates[requests, accepted].gather(
            1, (residual / torch.empty_like(residual).exponential_()).argmax(1, True)
        )
        tokens = pad(x.draft_tokens, (0, 1)).scatter(1, accepted[:, None], last)
        return accepted, tokens.where(positions <= accepted[:, None], -1)

    return Trial(run, partial(_errors, x, True))


def verify_case(requests: int, vocabulary: int) -> Case:
    return Case(
        name=f"verify-filtered-{requests}x{vocabulary}",
        description=f"verify, sampled, top_k {_TOP_K} and top_p {_TOP_P}, {requests} x {_LENGTH} x {vocabulary}",
        inputs=partial(_inputs, requests, vocabulary),
        contenders=(
            Contender(TRILITH, partial(_trilith, True)),
            Contender("unfiltered", partial(_trilith, False), is_variant=True),
            Contender("softmax + topk", _pytorch),
        ),
        timers=(GRAPH, COLD_L2),
        work=Work(flops=0, bytes=requests * (2 * _LENGTH + 1) * vocabulary * HALF_BYTES),
    )


CASES = (verify_case(64, 151936),)
