"""Rounds as a server runs them: with filters, a seed for each request, and packed logits."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, on, parameter
from test.dspark.draft_cases import Draft
from test.dspark.test_round import deviation
from trilith.dspark import DraftResult, add_correction, draft, embed, pick, project, stack, truncate, verify

TARGET = torch.tensor([0.04, 0.12, 0.36, 0.2, 0.16, 0.06, 0.03, 0.03])
DRAFT = torch.tensor([0.17, 0.16, 0.1, 0.15, 0.14, 0.1, 0.09, 0.09])
# top_k leaves the target 0.84, and top_p drops token 1 of that. The draft keeps tokens 0, 1 and 3.
FILTERS = {"top_k": 4, "top_p": 0.75, "min_p": 0.1}
FILTERED = [0.5, 0.2 / 0.72, 0.16 / 0.72]  # of tokens 2, 3 and 4


def lists(result):
    return [each.tolist() for each in result]


def uncorrected(requests):
    """The operands of a draft of one token from `DRAFT`, and the target's logits."""
    nothing, anchors = torch.zeros(8, 8).half(), torch.zeros(requests, dtype=torch.int64)
    base, target = (each.log().half().repeat(requests, rows, 1) for each, rows in ((DRAFT, 1), (TARGET, 2)))
    return (base, anchors, nothing, nothing.t()), target


@pytest.mark.parametrize(
    ("backend", "requests"),
    [parameter(REFERENCE, 50_000), parameter(EMULATORS[2], 600), *(parameter(gpu, 50_000) for gpu in GPUS)],
)
def test_a_filtered_round_emits_the_filtered_targets_distribution(backend, requests):
    operands, target = backend.place(uncorrected(requests))
    sampling = backend.place({"temperature": 1.0, "seed": torch.arange(requests), **FILTERS})
    block = backend.run(draft, *operands, **sampling, return_logits=True)
    assert block.tokens.unique().tolist() == [0, 1, 3]

    with backend.selected():
        found = verify(block, target, **sampling)
    first, second = found.emitted_tokens.cpu().T
    for tokens in (first, second[second >= 0]):
        assert tokens.unique().tolist() == [2, 3, 4]
        assert deviation(tokens - 2, FILTERED) < 4
    assert deviation(found.accepted_lengths, [1 - FILTERED[1], FILTERED[1]]) < 4

    # The check can fail. Here verification is not told that the draft was filtered.
    with backend.selected():
        wrong = verify(block, target, draft_logits=operands[0].float(), **sampling)
    assert deviation(wrong.emitted_tokens[:, 0] - 2, FILTERED) > 5


def served(requests, vocabulary):
    """A batch in which every request has options of its own. Rows of the target are packed."""
    case = Draft(requests=requests, vocabulary=vocabulary, vocab_size=vocabulary - 3, length=2, sampled=True)
    arguments, generator = case.arguments(), torch.Generator().manual_seed(1)

    def in_turn(*values):
        return torch.tensor(values).repeat(requests)[:requests]

    sampling = {name: arguments.pop(name) for name in ("temperature", "seed", "vocab_size")}
    sampling |= {"top_k": in_turn(4, 0, 30, 1, 9), "top_p": in_turn(0.9, 0.5, 1.0, 0.7), "min_p": in_turn(0.0, 0.05)}
    sampling |= {"seed": 3 - torch.arange(requests) * (2**33 + 1), "positions": in_turn(0, 7, 2**20, 100).int()}
    arguments |= {"base_logits": arguments["base_logits"].float() * 5, "return_logits": True}
    rows = torch.cat([arguments["base_logits"], torch.randn(requests, 1, vocabulary, generator=generator)], 1).half()
    return arguments, sampling, rows, in_turn(3, 3, 2, 3, 0, 1, 3)


def packed(rows, counts):
    is_there = torch.arange(rows.shape[1]) < counts[:, None]
    return {"target_logits": rows[is_there], "cu_seqlens": torch.nn.functional.pad(counts.cumsum(0), (1, 0))}


def serve(backend, arguments, sampling, rows, counts):
    block = backend.run(draft, **arguments, **sampling)
    with backend.selected():
        return block, verify(block, **backend.place(packed(rows, counts) | sampling))


@pytest.mark.parametrize(
    ("backend", "vocabulary"),
    [parameter(EMULATORS[1], 4200), *(parameter(gpu, 4200) for gpu in GPUS), parameter(GPUS[0], 151936)],
)
def test_kernels_draw_what_the_reference_does(backend, vocabulary):
    batch = served(10, vocabulary)
    (block, found), (expected_block, expected) = serve(backend, *batch), serve(REFERENCE, *batch)
    assert block.tokens.tolist() == expected_block.tokens.tolist()
    torch.testing.assert_close(block.logits.cpu(), expected_block.logits, rtol=0, atol=1e-4)
    assert lists(found) == lists(expected)
    assert expected.emitted_lengths.unique().tolist() == [0, 1, 2, 3]


@on(REFERENCE, GPUS[0])
def test_a_request_with_its_own_seed_does_not_depend_on_its_batch(backend):
    arguments, sampling, rows, counts = served(10, 136)
    whole = serve(backend, arguments, sampling, rows, counts)
    for chosen in ([9, 2, 0], [3]):
        part = {name: arguments[name][chosen] for name in ("base_logits", "anchor_ids")}
        options = {name: each[chosen] if torch.is_tensor(each) else each for name, each in sampling.items()}
        block, found = serve(backend, arguments | part, options, rows[chosen], counts[chosen])
        assert lists((block.tokens, *found)) == lists(each[chosen] for each in (whole[0].tokens, *whole[1]))


def test_without_the_drafts_logits_a_text_depends_on_its_seed_alone():
    """Not on where its rounds start."""
    zero, logits = torch.zeros(50, dtype=torch.int64), torch.zeros(50, 2, 1000)

    def emitted(drafts, start):
        return verify(drafts[:, None], logits, temperature=1.0, seed=torch.arange(50), positions=zero + start)[1]

    first, second = emitted(zero - 1, 5)[:, 0], emitted(zero - 1, 6)[:, 0]
    assert torch.equal(emitted(first, 5), torch.stack([first, second], 1))
    assert (first == second).sum() < 3


def test_a_round_may_be_planned_by_the_drafts_that_the_last_one_left():
    """As a budget from earlier confidences does. The seeds stay, and both rounds draft position 1."""
    operands, target = uncorrected(20_000)
    zero, sampling = operands[1], {"temperature": 1.0, "seed": torch.arange(20_000)}
    left = draft(operands[0].repeat(1, 2, 1), *operands[1:], **sampling, positions=zero).tokens[:, 1]
    block = draft(*operands, **sampling, positions=zero + 1, return_logits=True)
    planned, peeking = (
        verify(block, target, (each == 2).int(), **sampling, positions=zero + 1).emitted_tokens[:, 0]
        for each in (left, block.tokens[:, 0])
    )
    assert deviation(planned, TARGET) < 4.5 < deviation(peeking, TARGET)


def test_packed_logits_give_what_padded_ones_do():
    arguments, sampling, rows, counts = served(7, 136)
    block, found = serve(REFERENCE, arguments, sampling, rows, counts)
    expected = verify(block, rows, counts - 1, **sampling)
    assert lists(each[counts > 0] for each in found) == lists(each[counts > 0] for each in expected)
    assert lists(each[4] for each in found) == [0, [-1] * 3, 0, 0]


@pytest.mark.slow
def test_a_filtered_loop_of_ones_own_gets_the_kernels_of_draft():
    def loop(base, anchors, embedding, projection, temperature, top_k, seeds):
        tokens = [anchors]
        for row in range(2):
            logits = add_correction(base, project(embed(tokens[-1], embedding), projection), row)
            kept = truncate(logits, temperature=temperature, top_k=top_k)
            tokens.append(pick(kept, row, temperature=temperature, seed=seeds))
        return stack(tokens[1:])

    def inputs(requests):
        arguments, sampling, *_ = served(requests, 136)
        return [*arguments.values()][:4] + [sampling[name] for name in ("temperature", "top_k", "seed")]

    program = trilith.compile(loop, *inputs(5), target="sm_80")
    kernels = [launch.kernel for launch in program.launches(*inputs(5))]
    assert kernels == ["draft_step", "filter_summarize", "filter_search"] * 2 + ["draft_finish"]
    assert torch.equal(program(*inputs(7)), loop(*inputs(7)))


@pytest.mark.parametrize("temperature", [0.0, 0.3, torch.tensor([0.0, 0.3]).repeat(5000)], ids=["0", "0.3", "mixed"])
def test_a_draft_at_another_temperature_does_not_bias_the_target(temperature):
    operands, target = uncorrected(10_000)
    block = tokens, logits, _ = draft(*operands, temperature=temperature, seed=0, return_logits=True)

    def error(drafts, logits=None):
        return deviation(verify(drafts, target, temperature=1.0, seed=0, draft_logits=logits)[1][:, 0], TARGET)

    errors = error(block), error(DraftResult(*block)), error(tokens, logits.clone()), error(tokens.int(), logits)
    assert max(errors) < 4.5 < error(tokens.clone(), logits.clone())


def test_verify_never_guesses_how_a_result_was_drawn():
    operands, target = uncorrected(2)
    copy = tree_map_only(torch.Tensor, torch.clone, draft(*operands, temperature=0.5, return_logits=True))
    pruned = draft(*operands, temperature=0.5, return_logits=True, d2t=torch.arange(7, -9, -2))
    for given, message in ((copy, "draft_temperature: found None"), (pruned, "draft_logits: found those of a pruned")):
        with pytest.raises(ValueError, match=message):
            verify(given, target, temperature=1.0)
        assert lists(verify(given, target)) == lists(verify(given.tokens, target))  # A greedy target need not know.


def test_the_result_keeps_its_temperature_under_torch_compile():
    def drafting(temperature):
        return draft(*operands, temperature=temperature, top_k=3, seed=1, return_logits=True)

    def verifying(block):
        return verify(block, target, temperature=1.0, top_p=0.9, seed=1)

    def whole(temperature):
        return verifying(drafting(temperature))

    operands, target = uncorrected(50)
    compiled = partial(torch.compile, backend="eager", fullgraph=True)
    for temperature in (0.3, 0.0):
        expected = lists(whole(temperature))
        assert lists(verifying(compiled(drafting)(temperature))) == expected
        assert lists(compiled(verifying)(drafting(temperature))) == expected
        assert lists(compiled(whole)(temperature)) == expected
