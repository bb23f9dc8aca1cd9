"""The measures by which the other tests judge must be able to fail."""

import math

import pytest
import torch

from test.nsa.cases import Case, assert_best_blocks, assert_right
from trilith._torch.accuracy import relative_error
from trilith.nsa import parallel_nsa


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([3, -math.inf], [3, -math.inf], 0),
        ([3, -1e30], [3, -math.inf], math.inf),
        ([3, math.nan], [3, 4], math.inf),
        ([3, math.nan], [3, math.nan], math.inf),
        ([0, 1e-9], [0, 0], math.inf),
    ],
)
def test_relative_error(found, expected, error):
    assert relative_error(torch.tensor(found), torch.tensor(expected)) == pytest.approx(error)


@pytest.mark.parametrize("wrong", [[0, 2, 5, 6], [3, 0, 5, 6], [0, 5, 6, -1], [0, 3, 4, 6], [0, 5, 5, 6]], ids=str)
def test_a_wrong_list_is_caught(wrong):
    arguments = Case(keys=100, queries=1).arguments()
    arguments["q"].fill_(1)
    arguments["k"][:, 48:64] = 1
    assert_best_blocks(torch.tensor([[[[0, 3, 5, 6]]]], dtype=torch.int32), arguments)
    with pytest.raises(AssertionError):
        assert_best_blocks(torch.tensor([[[wrong]]], dtype=torch.int32), arguments)


def test_a_window_one_key_too_long_is_caught():
    arguments = Case(keys=100).arguments()
    with pytest.raises(AssertionError):
        assert_right(arguments, *parallel_nsa(**arguments | {"window_size": 25}, return_block_indices=True))
