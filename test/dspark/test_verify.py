"""DSpark's verification."""

import math

import torch

from test.backends import EMULATORS, GPUS, REFERENCE, everywhere, on, on_kernels
from trilith.dspark import verify, verify_speculative

on_one_emulator = on(REFERENCE, EMULATORS[2], *GPUS)


def lists(result):
    return [each.tolist() for each in result]


def one_hot(tokens, vocabulary=8):
    return torch.nn.functional.one_hot(torch.tensor(tokens), vocabulary).half()


@everywhere
def test_greedy(backend):
    drafts, targets = (
        torch.tensor([[1, 2, 3]] * 5),
        [[1, 2, 3, 4], [1, 5, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4], [0, 2, 3, 4]],
    )
    lengths = torch.tensor([9, 3, 1, -1, 2], dtype=torch.int32)
    emitted = [[1, 2, 3, 4], [1, 5, -1, -1], [1, 2, -1, -1], [1, -1, -1, -1], [0, -1, -1, -1]]
    expected = [[3, 1, 1, 0, 0], emitted, [4, 2, 2, 1, 1], [0, 2, 0, 0, 2]]
    assert lists(backend.run(verify, drafts, one_hot(targets), lengths)) == expected
    assert lists(backend.run(verify_speculative, drafts, torch.tensor(targets), lengths)) == expected


@everywhere
def test_nothing_follows_a_stop_token(backend):
    drafts = torch.tensor([[1, 7, 3], [1, 2, 3], [1, 2, 6], [-1, 2, 3]], dtype=torch.int32)
    targets = torch.tensor([[1, 7, 3, 4], [1, 6, 7, 4], [1, 2, 3, 6], [-1, 2, 3, 4]])
    found = backend.run(verify_speculative, drafts, targets, stop_token_ids=torch.tensor([6, 7]))
    assert found.accepted_lengths.tolist() == [2, 1, 2, 0]
    assert found.emitted_tokens.tolist()[:3] == [[1, 7, -1, -1], [1, 6, -1, -1], [1, 2, 3, -1]]


@on_one_emulator
def test_without_drafts_the_target_just_decodes(backend):
    found = backend.run(verify, torch.empty(2, 0, dtype=torch.int64), one_hot([[3], [5]]))
    assert lists(found) == [[0, 0], [[3], [5]], [1, 1], [0, 0]]


def sampled_round(requests, length, vocabulary):
    """Drafts from a distribution near the target's. Some requests are greedy, on either side."""
    generator = torch.Generator().manual_seed(0)
    target = (torch.randn(requests, length + 1, vocabulary, generator=generator) * 3).half()
    drafted = target[:, :length] + 0.7 * torch.randn(requests, length, vocabulary, generator=generator)
    tokens = torch.multinomial(drafted[..., :-3].flatten(0, 1).softmax(1), 1, generator=generator)
    numbers = torch.arange(requests)
    return (tokens.view(requests, length), target, (length - numbers % 3).int()), {
        "temperature": torch.where(numbers % 7 == 5, 0.0, 0.8),
        "draft_logits": drafted,
        "draft_temperature": torch.where(numbers % 7 == 3, 0.0, 1.0),
        "seed": 2**63 + 5,
        "vocab_size": vocabulary - 3,
    }


def assert_as_the_reference(backend, *shape):
    """The two draw the same random numbers."""
    operands, options = sampled_round(*shape)
    expected = verify(*operands, **options)
    assert len(expected.accepted_lengths.unique()) > 2
    assert lists(backend.run(verify, *operands, **options)) == lists(expected)


@on_kernels
def test_rejection_sampling(backend):
    assert_as_the_reference(backend, 12, 2, 2500)


@on(*GPUS)
def test_rejection_sampling_over_a_real_vocabulary(backend):
    assert_as_the_reference(backend, 14, 7, 151936)


@everywhere
def test_hard_rows(backend):
    (drafts, target, lengths), options = sampled_round(5, 2, 2500)
    target[:, 0], options["draft_logits"][:, 0], drafts[:, 0] = -math.inf, -math.inf, 2
    target[:, 0, 2] = options["draft_logits"][:, 0, 2] = 0  # The first draft is certain.
    drafts[:3, 1] = torch.tensor([-1, 2498, 2**40])  # no token, a column that is padding, and far outside
    target[3, 1], target[4, 1], drafts[3:, 1] = math.nan, -math.inf, 9
    target[:, :, 2497:] = 60000
    found = backend.run(verify, drafts, target, lengths.fill_(2), **options)
    assert found.accepted_lengths.tolist() == [1] * 5
    assert all(first == 2 and 0 <= extra < 2497 for first, extra, _ in found.emitted_tokens.tolist())
    assert found.emitted_tokens[3:, 1].tolist() == [0, 0]
