"""DSpark's steps in SGLang's forms. They need no SGLang, and so can run on any GPU."""

import pytest
import torch
from torch.nn import functional

from test.integrations.sglang.graphs import DEVICES, captured
from trilith._integrations.sglang.dspark.steps import accept, schedule


@pytest.mark.parametrize("device", DEVICES)
def test_a_budget_goes_to_the_likeliest_drafts(device):
    confidence = torch.tensor([[1, 0.9, 0.1], [0.5, 0.9, 0.9], [0, 1, 1]], device=device)
    assert [schedule(confidence, budget).tolist() for budget in (0, 3, 9)] == [[1, 1, 1], [3, 2, 1], [4, 4, 1]]


@pytest.mark.parametrize("device", DEVICES)
def test_accepted_drafts_are_cut_at_their_limits(device):
    candidates = torch.tensor([[9, 1, 2, 3], [9, 1, 7, 3], [9, 1, 2, 3], [9, 1, 2, 3]], device=device)
    logits = functional.one_hot(torch.tensor([1, 2, 3, 4] * 4, device=device), 1000).float()
    limits = torch.zeros(4, dtype=torch.int64, device=device)
    run = captured(lambda: accept(candidates, logits, limits), device)
    limits.copy_(torch.tensor([4, 4, 2, 0]))
    assert [each.tolist() for each in run()] == [[3, 1, 1, 0], [4, 2, 2, 1], [0, 0, 2, 3]]
