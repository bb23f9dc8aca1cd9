"""DSpark's ops."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith import dspark
from trilith._tools.catalogue.entry import Entry
from trilith._tools.catalogue.problem import Draw, Error, Errors, Problem, Tensors, Work, by_reference, widened
from trilith._torch.accuracy import TOLERANCES
from trilith._torch.calls import call
from trilith.dialect import dspark as ops
from trilith.dialect.dspark.constants import Stream
from trilith.dialect.fields import Axis
from trilith.dspark._operators import HEAD, NOMINATE
from trilith.dspark._reference import sampling as dspark_sampling
from trilith.dspark._reference.shards import column_of

_SHORTFALL = 1e-4  # of a drafted token's score, against the best
_SUMS = 1e-4  # for results that are formed and kept in float32
_SAMPLING = "temperature", "seed"
_HEAD_OPERANDS = "embedding", "hidden_states", "state", "head_weight", "head_bias"


def _sizes(requests: int = 0, length: int = 0, rank: int = 0, vocabulary: int = 0, hidden: int = 0) -> dict[Axis, int]:
    axes = ops.REQUESTS, ops.POSITIONS, ops.RANK, ops.VOCABULARY, ops.INPUT_VOCABULARY, ops.HIDDEN
    return dict(zip(axes, (requests, length, rank, vocabulary, vocabulary, hidden), strict=True))


def weights(draw: Draw, rank: int, vocabulary: int) -> Tensors:
    return draw.operands(ops.MarkovLogits, _sizes(rank=rank, vocabulary=vocabulary), "token_embedding", "projection")


def _markov(draw: Draw, requests: int, rank: int, vocabulary: int) -> Problem:
    x = draw.operands(ops.MarkovLogits, _sizes(requests, 1, rank, vocabulary))
    problem = by_reference(lambda x: {"logits": dspark.markov_logits(**x)}, x, {"logits": TOLERANCES[draw.dtype]})
    touched = {("*", "token_embedding"): min(requests / vocabulary, 1)}
    return replace(problem, work=Work({"for_markov/*": 2 * requests * rank * vocabulary}, touched))


def _whole(x: dict[str, Any]) -> Tensor:
    return dspark.draft(**x).tokens


def _from_primitives(x: dict[str, Any]) -> Tensor:
    tokens, sampling = [x["anchor_ids"]], {name: x[name] for name in _SAMPLING if name in x}
    for position in range(x["base_logits"].shape[1]):
        correction = dspark.project(dspark.embed(tokens[-1], x["token_embedding"]), x["projection_t"])
        tokens.append(dspark.pick(dspark.add_correction(x["base_logits"], correction, position), position, **sampling))
    return dspark.stack(tokens[1:])


def _draft(
    op: Callable[[Tensors], Tensor], draw: Draw, requests: int, length: int, rank: int, vocabulary: int, sampled: int
) -> Problem:
    sizes = _sizes(requests, length, rank, vocabulary)
    x = draw.operands(ops.Draft, sizes) | (draw.operands(ops.Draft, sizes, *_SAMPLING) if sampled else {})

    def judge(found: Tensors) -> Errors:
        """Rounding may flip a near-tie, so each token is judged by its score, given the tokens before it."""
        tokens, wide = found["tokens"], widened(x)
        if not ((tokens >= 0) & (tokens < vocabulary)).all():
            return {"tokens": Error(torch.inf, _SHORTFALL)}
        previous, shortfalls, noise = x["anchor_ids"], [], dspark_sampling.Noise(x.get("seed"))
        for position, token in enumerate(tokens.unbind(1)):
            logits = wide["base_logits"][:, position] + wide["token_embedding"][previous] @ wide["projection_t"]
            scores = dspark_sampling.scores(logits, x.get("temperature"), noise, position, Stream.DRAFT)
            shortfalls.append(float((scores.amax(1) - scores.gather(1, token[:, None])[:, 0]).max()))
            previous = token
        return {"tokens": Error(max(shortfalls), _SHORTFALL)}

    touched = {("*", "token_embedding"): min(requests / vocabulary, 1), ("*", "base_logits"): 1 / length}
    positions = length if op is _whole else 1  # in one call
    work = Work({"for_draft/*": 2 * positions * requests * rank * vocabulary}, touched)
    return Problem(lambda: {"tokens": op(x)}, judge, work)


def _shard_step(x: Tensors) -> Tensors:
    """The greedy step of the second of two ranks, with an rnn head."""
    base, projection = x["base_logits"], x["projection_t"]
    latent, state = call(HEAD, *(x[name] for name in _HEAD_OPERANDS), True)
    first = base.shape[2]
    keys, logits = call(NOMINATE, base, latent, projection, None, None, 0, first, None, None, 2 * first, True)
    return {"latent": latent, "state": state, "logits": logits, "columns": column_of(keys) - first}


def _shard(draw: Draw, requests: int, hidden: int, rank: int, vocabulary: int) -> Problem:
    sizes = _sizes(requests, 1, rank, vocabulary, hidden)
    x = draw.operands(
        ops.Head, sizes | {ops.HEAD_OUTPUTS: 3 * rank, ops.HEAD_INPUTS: 2 * rank + hidden}, *_HEAD_OPERANDS
    )
    x |= draw.operands(ops.Nominate, sizes, "base_logits", "projection")
    x["projection_t"] = x["projection_t"].contiguous()  # The other cases have the other order.
    problem = by_reference(_shard_step, x, defaultdict(lambda: TOLERANCES[draw.dtype]))

    def judge(found: Tensors) -> Errors:
        """Rounding may flip a near-tie, so the columns are judged by the logits that came with them."""
        misses = int((found["columns"] != found["logits"].argmax(1)).sum())
        return problem.judge(found) | {"columns": Error(misses, 0)}

    return Problem(problem.run, judge, Work({"dspark_nominate": 2 * requests * rank * vocabulary}))


def _named(op: Any, x: Tensors) -> Tensors:
    results = op(**x)
    return {"logits": results} if isinstance(results, Tensor) else dict(results._asdict())


def _confidence(draw: Draw, requests: int, length: int, hidden: int, rank: int, vocabulary: int) -> Problem:
    names = "hidden_states", "token_embedding", "weight", "bias", "anchor_ids", "tokens"
    x = draw.operands(ops.Confidence, _sizes(requests, length, rank, vocabulary, hidden), *names)
    work = Work(touched={("*", "token_embedding"): min(requests * length / vocabulary, 1)})
    return replace(by_reference(partial(_named, dspark.confidence), x, {"logits": _SUMS}), work=work)


def _admission(op: Any, x: Tensors) -> Problem:
    """float32 cannot tell near-ties apart, so the lengths may move by a few drafts."""
    tolerances = defaultdict(lambda: 0.01, survival=_SUMS, expected_throughput=_SUMS)
    return by_reference(partial(_named, op), x, tolerances)


def _confidence_logits(draw: Draw, requests: int, length: int) -> Tensors:
    return draw.operands(ops.Admission, _sizes(requests, length), wide=["scores"])


def schedule_inputs(draw: Draw, requests: int, length: int) -> Tensors:
    curve = 1e5 / (2 * requests + torch.arange(requests * (length + 1) + 1, device=draw.device))
    return _confidence_logits(draw, requests, length) | {"step_curve": curve}


def _schedule(draw: Draw, requests: int, length: int) -> Problem:
    return _admission(dspark.schedule, schedule_inputs(draw, requests, length))


def _allocate(draw: Draw, requests: int, length: int) -> Problem:
    budget = torch.full((1,), requests * length // 2, device=draw.device)
    return _admission(dspark.allocate, _confidence_logits(draw, requests, length) | {"budget": budget})


def _mostly(draw: Draw, right: Tensor) -> Tensor:
    """Drafts of which three in four are the target's tokens."""
    return torch.where(draw.integers(4, *right.shape) > 0, right, 0)[:, :-1].contiguous()


def _searching(vocabulary: int) -> Work:
    """With a top_k below 64, the search for a row's cutoff reads at most 64 groups of 64 columns."""
    return Work(touched={("filter_search", "*logits"): min(64 * 64 / vocabulary, 1)})


def _truncate(draw: Draw, requests: int, vocabulary: int) -> Problem:
    def count(x: dict[str, Any]) -> Tensors:
        return {"kept": dspark.truncate(**x).isfinite().sum(1)}

    x = {"logits": draw.normal(requests, vocabulary) * 3, "top_k": draw.integers(64, requests)}
    x |= draw.operands(ops.Truncate, _sizes(requests), "temperature", "top_p", "min_p")
    return replace(by_reference(count, x, {"kept": _SUMS}), work=_searching(vocabulary))


def _verify(draw: Draw, requests: int, length: int, vocabulary: int, sampled: int, served: bool = False) -> Problem:
    logits = draw.normal(requests, length + 1, vocabulary)
    x = {"draft_tokens": _mostly(draw, logits.argmax(2)), "target_logits": logits}
    if sampled:
        x |= draw.operands(ops.Verify, _sizes(requests), *_SAMPLING)
        x["draft_logits"] = logits[:, :-1] + draw.normal(requests, length, vocabulary) / 4
    if served:
        x |= draw.operands(ops.Verify, _sizes(requests), "top_p") | {"top_k": draw.integers(63, requests) + 1}
        x |= {"target_logits": logits.flatten(0, 1), "cu_seqlens": draw.boundaries(requests, length + 1)}
    return replace(by_reference(partial(_named, dspark.verify), x, defaultdict(float)), work=_searching(vocabulary))


def _accept(draw: Draw, requests: int, length: int) -> Problem:
    tokens = draw.integers(32000, requests, length + 1)
    x = {"draft_tokens": _mostly(draw, tokens), "target_tokens": tokens}
    return by_reference(partial(_named, dspark.verify_speculative), x, defaultdict(float))


_BLOCK, _SMALL_BLOCK = {"requests": 64, "length": 7}, {"requests": 8, "length": 3}
_HEAD, _SMALL_HEAD = {"rank": 256, "vocabulary": 151936}, {"rank": 64, "vocabulary": 256}
_RAGGED, _GREEDY = {"requests": 61}, {"sampled": 0}
_DRAFT = Entry("draft", "draft", partial(_draft, _whole), _BLOCK | _HEAD | _GREEDY, _RAGGED, _SMALL_BLOCK | _SMALL_HEAD)
_VERIFY = Entry(
    "verify", "verify", _verify, _BLOCK | {"vocabulary": 151936} | _GREEDY, _RAGGED, _SMALL_BLOCK | {"vocabulary": 256}
)


def _sampled(entry: Entry) -> Entry:
    summary = f"{entry.summary}, with a temperature"
    return replace(entry, name=f"{entry.name}-sampled", summary=summary, shape={**entry.shape, "sampled": 1})


ENTRIES = (
    Entry(
        "markov",
        "markov_logits",
        _markov,
        {"requests": 64, **_HEAD},
        _RAGGED,
        {"requests": 8, **_SMALL_HEAD},
        ("markov_logits",),
        in_demo=True,
        tuning_turn=1,
    ),
    replace(_DRAFT, in_demo=True, tuning_turn=2),
    _sampled(_DRAFT),
    replace(
        _DRAFT,
        name="draft-primitives",
        summary="the draft loop's primitives",
        build=partial(_draft, _from_primitives),
        functions=("embed", "project", "add_correction", "pick", "stack"),
    ),
    Entry(
        "draft-shard",
        "one rank's step over a sharded vocabulary",
        _shard,
        {"requests": 64, "hidden": 4096, **_HEAD},
        _RAGGED,
        {"requests": 8, "hidden": 64, **_SMALL_HEAD},
    ),
    Entry(
        "truncate",
        "top_k, top_p and min_p",
        _truncate,
        {"requests": 64, "vocabulary": 151936},
        _RAGGED,
        {"requests": 8, "vocabulary": 256},
        ("truncate",),
    ),
    Entry(
        "confidence",
        "confidence",
        _confidence,
        _BLOCK | {"hidden": 4096} | _HEAD,
        _RAGGED,
        _SMALL_BLOCK | {"hidden": 64} | _SMALL_HEAD,
    ),
    Entry("schedule", "schedule", _schedule, _BLOCK, _RAGGED, _SMALL_BLOCK),
    Entry("allocate", "allocate", _allocate, _BLOCK, _RAGGED, _SMALL_BLOCK),
    _VERIFY,
    _sampled(_VERIFY),
    replace(
        _sampled(_VERIFY),
        name="verify-filtered",
        summary="verify, with top_k, top_p and packed logits",
        build=partial(_verify, served=True),
    ),
    Entry("accept", "verify_speculative", _accept, _BLOCK, _RAGGED, _SMALL_BLOCK, ("verify_speculative",)),
)
