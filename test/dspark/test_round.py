"""Whole rounds of DSpark: what they emit follows the target's distribution, and they replay from a CUDA graph."""

import math

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, on
from test.dspark.draft_cases import Draft
from trilith.dspark import confidence, draft, schedule, verify

# The emulator takes milliseconds for each request, so other tests tie it to the reference draw by draw.
in_bulk = on(REFERENCE, GPUS[0])


def deviation(tokens, expected):
    """The largest difference of a token's frequency from its probability, in standard deviations."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    found = torch.bincount(tokens.flatten().cpu(), minlength=len(expected)) / tokens.numel()
    return float(((found - expected).abs() / (expected * (1 - expected) / tokens.numel()).sqrt()).max())


def drafted(backend, logits, requests, temperature, seed):
    """From the same [length, vocabulary] logits for every request, with no correction."""
    nothing = logits.new_zeros(logits.shape[1], 8)
    operands = logits.repeat(requests, 1, 1), torch.zeros(requests, dtype=torch.int64), nothing, nothing.t()
    return backend.run(draft, *operands, temperature=temperature, seed=seed, return_logits=True)


@in_bulk
def test_drafts_come_from_the_float32_softmax(backend):
    logits = torch.tensor([[20, 19.875, 19.5]] * 2, dtype=torch.bfloat16)
    tokens, again = (drafted(backend, logits, 100_000, 0.7, seed).tokens for seed in (0, 1))
    q = (logits[0].double() / 0.7).softmax(0)
    assert deviation(tokens, q) < 4.5 < deviation(tokens, (logits[0] / 0.7).softmax(0))
    for other in (tokens[:, 1], tokens[:, 0].roll(1), again[:, 0]):  # the next position, request and seed
        assert deviation(tokens[:, 0] * 3 + other, q.outer(q).flatten()) < 4.5


@in_bulk
def test_many_unlikely_tokens_get_their_share(backend):
    logits = torch.zeros(1, 4096)
    logits[0, 0] = math.log(4095)
    tokens = drafted(backend, logits, 2000, 1.0, 7).tokens
    assert deviation((tokens + 1023) // 1024, [0.5, *[1024 / 8190] * 3, 1023 / 8190]) < 4.5


@in_bulk
@pytest.mark.parametrize("knows_q", [True, False])
def test_one_seed_serves_draft_and_verification(backend, knows_q):
    q, p, requests = torch.tensor([[0.6, 0.35, 0.05]]), torch.tensor([[0.1, 0.55, 0.35]] * 2), 100_000
    tokens, logits, _ = drafted(backend, q.log(), requests, 1.0, 3)
    options = {"temperature": 1.0, "draft_logits": logits if knows_q else None, "seed": 3}
    found = backend.run(verify, tokens, p.log().repeat(requests, 1, 1), **options)
    assert deviation(found.emitted_tokens[:, 0], p[0]) < 4.5
    rate = float(q.minimum(p[0]).sum() if knows_q else q[0] @ p[0])
    assert deviation(found.accepted_lengths, [1 - rate, rate]) < 4.5


def first_tokens(backend, choose_lengths, requests=4000):
    """The paper's counterexample, in which only token 0 leads to a confident continuation.

    Each request is a batch of its own to the scheduler, which sees one of two inputs.
    """
    tokens, logits, _ = drafted(backend, torch.zeros(2, 2), requests, 1.0, 11)
    states, embedding = torch.tensor([[1.0], [0.0]]).repeat(requests, 1, 1), torch.tensor([[2.2], [-9.0], [0.0]])
    previous = {"anchor_ids": torch.full((requests,), 2), "tokens": tokens, "token_embedding": embedding}
    scores = backend.run(confidence, states, torch.tensor([[math.log(4), 1.0]]), **previous)
    inputs, which = scores.unique(dim=0, return_inverse=True)
    assert len(inputs) == 2
    lengths = torch.cat([choose_lengths(each[None]) for each in inputs])[which]
    target = torch.tensor([0.7, 0.3]).log().repeat(requests, 3, 1)
    return backend.run(verify, tokens, target, lengths, temperature=1.0, draft_logits=logits, seed=11).emitted_tokens[
        :, 0
    ]


@on(REFERENCE, EMULATORS[2], GPUS[0])
@pytest.mark.parametrize("second_step", [50.0, 60.0], ids=["stops-at-once", "admits-the-first"])
def test_a_scheduled_round_emits_the_targets_distribution(backend, second_step):
    """The emulator runs only the scheduler, which is called twice."""
    curve, others = torch.tensor([0, 100, second_step, 45]), REFERENCE if backend.kind == "emulator" else backend
    tokens = first_tokens(others, lambda scores: backend.run(schedule, scores, curve).lengths)
    assert deviation(tokens, [0.7, 0.3]) < 4.5


@in_bulk
def test_a_batch_with_a_markov_head_emits_the_targets_pairs_of_tokens(backend):
    """The target is a Markov chain, and one scheduler sees all requests. A round of one token is topped up."""
    requests, generator = 20_000, torch.Generator().manual_seed(0)
    chain, embedding, projection = (torch.randn(shape, generator=generator) for shape in ((3, 3), (3, 8), (8, 3)))
    anchors, sampling = torch.zeros(requests, dtype=torch.int64), {"temperature": 0.9, "seed": 5}
    operands = torch.zeros(requests, 3, 3), anchors, embedding, projection / 3
    tokens, logits, _ = backend.run(draft, *operands, **sampling, return_logits=True)
    states, weight = torch.randn(requests, 3, 8, generator=generator), torch.randn(1, 16, generator=generator) / 2
    scores = backend.run(confidence, states, weight, anchor_ids=anchors, tokens=tokens, token_embedding=embedding)
    lengths = backend.run(schedule, scores, 1 / (3 * requests + torch.arange(4 * requests + 1.0))).lengths
    assert lengths.unique().tolist() == [0, 1, 2, 3]
    target = chain[torch.cat([anchors[:, None], tokens.cpu()], 1)]
    first, second = backend.run(verify, tokens, target, lengths, draft_logits=logits, **sampling)[1].cpu().T[:2]
    p = (chain.double() / 0.9).softmax(1)
    second = torch.where(second < 0, p[first].multinomial(1, generator=generator)[:, 0], second)
    pairs = (p[0, :, None] * p).flatten()
    assert deviation(first * 3 + second, pairs) < 4.5 < deviation(tokens[:, 0] * 3 + tokens[:, 1], pairs)


def test_the_same_check_catches_a_scheduler_that_takes_the_global_maximum():
    def best_lengths(scores):
        tokens = torch.cat([torch.ones(1), scores[0].sigmoid().cumprod(0)]).cumsum(0)
        return (tokens * torch.tensor([100, 50, 45])).argmax()[None]

    tokens = first_tokens(REFERENCE, best_lengths)
    assert deviation(tokens, [0.85, 0.15]) < 4.5 < deviation(tokens, [0.7, 0.3])


def round_inputs(seed):
    arguments, generator = Draft(sampled=True).arguments(), torch.Generator().manual_seed(seed)
    base, embedding = arguments["base_logits"].roll(seed, 0), arguments["token_embedding"]
    return [
        base,
        arguments["anchor_ids"],
        embedding,
        arguments["projection_t"] / 4,
        arguments["temperature"].roll(seed),
        torch.tensor([seed]),
        torch.randn(5, 3, 16, generator=generator).half(),
        torch.randn(1, 16 + embedding.shape[1], generator=generator) / 4,
        1000 / (10 + seed + torch.arange(21.0)),
        torch.cat([base, base[:, :1]], 1),
    ]


def whole_round(base, anchors, embedding, projection, temperature, seed, states, weight, curve, target):
    sampling = {"temperature": temperature, "seed": seed}
    tokens, logits, _ = draft(base, anchors, embedding, projection, **sampling, return_logits=True)
    scores = confidence(states, weight, anchor_ids=anchors, tokens=tokens, token_embedding=embedding)
    lengths = schedule(scores, curve).lengths
    return tokens, lengths, *verify(tokens, target, lengths, draft_logits=logits, **sampling)


def assert_as_the_reference(found, inputs):
    assert [each.tolist() for each in found] == [each.tolist() for each in whole_round(*inputs)]


@on(EMULATORS[0], GPUS[0])
def test_a_round_compiles_into_one_program(backend):
    program = trilith.compile(whole_round, *round_inputs(0), target=backend.target)
    assert_as_the_reference(backend.run(program, *round_inputs(1)), round_inputs(1))


@pytest.mark.gpu
def test_a_round_replays_from_a_graph_with_new_inputs():
    inputs, graph = [each.cuda() for each in round_inputs(0)], torch.cuda.CUDAGraph()
    whole_round(*inputs)
    draft(*inputs[:4], temperature=1.0)
    with torch.cuda.graph(graph):
        found, unseeded = whole_round(*inputs), draft(*inputs[:4], temperature=1.0).tokens
    draws = []
    for seed in (1, 2, 2):
        for old, new in zip(inputs, round_inputs(seed), strict=True):
            old.copy_(new)
        graph.replay()
        assert_as_the_reference(found, round_inputs(seed))
        draws.append(unseeded.tolist())
    assert draws[1] != draws[2]
