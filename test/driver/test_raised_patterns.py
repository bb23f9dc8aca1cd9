"""Plain PyTorch that runs on the kernels keeps its meaning."""

import math

import pytest
import torch
from torch.nn import functional

import trilith
from test.driver.test_mixed_programs import TARGET, assert_close, half, launched

pytestmark = pytest.mark.slow


def test_window_attention_with_and_without_nan():
    def attend(q, k, v):
        distances = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        mask = (distances >= 0) & (distances < 5)
        return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2), None

    inputs = half(1, 4, 140, 16), half(1, 2, 140, 16), -half(1, 2, 140, 16)
    program = trilith.compile(attend, *inputs, target=TARGET)
    assert launched(program, *inputs) == ["nsa_window"]
    inputs[0][0, 3, 9, 1] = inputs[1][0, 0, 139, 2] = inputs[2][0, 1, 0, 3] = math.nan
    (found, nothing), (expected, _) = program(*inputs), attend(*inputs)
    assert nothing is None and torch.equal(found.isnan(), expected.isnan())
    assert_close(found.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize(
    ("gather", "bad"), [(lambda table, ids: table[ids], -25), (lambda table, ids: functional.embedding(ids, table), -1)]
)
def test_a_correction_wraps_or_refuses_its_ids(gather, bad):
    def correct(logits, ids, table, projection):
        return logits + gather(table, ids) @ projection

    logits, ids, weights = half(3, 40), torch.tensor([0, bad + 1, 23]), (half(24, 16), half(16, 40))
    program = trilith.compile(correct, logits, ids, *weights, target=TARGET)
    assert launched(program, logits, ids, *weights) == ["markov_logits"]
    assert_close(program(logits, ids, *weights), correct(logits, ids, *weights))
    for each in 24, bad:
        with pytest.raises(IndexError):
            program(logits, torch.tensor([0, each, 1]), *weights)


def test_a_greedy_draft_takes_the_first_nan():
    def pick(logits, ids, table, projection):
        return (logits + table[ids] @ projection).argmax(-1)

    inputs = logits, _, table, projection = half(4, 40), torch.arange(4), half(24, 16), half(16, 40)
    program = trilith.compile(pick, *inputs, target=TARGET)
    assert '"dspark.draft"' in program.ir("composite")
    logits[0, 3], logits[0, 7], logits[0, 9], table[1, 2] = math.inf, math.nan, math.nan, math.nan
    assert torch.equal(program(*inputs), pick(*inputs))
    projection[5, 20] = math.nan
    assert program(*inputs).tolist() == [7, 0, 20, 20]
