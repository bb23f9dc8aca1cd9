"""top_k, top_p and min_p: which tokens they keep."""

import math
from itertools import product

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, parameter
from test.lowering.headline import compile_calls
from test.lowering.machine_faults import faults_of, needs_ptxas
from trilith.dspark import draft, truncate, verify

ORDERS = "top_k_first", "joint", "min_p_first"


def kept_by_definition(row, temperature, top_k, top_p, min_p, order):
    """Works on the distinct values, so that tokens that tie share their fate."""
    row = row.double().nan_to_num(-math.inf, math.inf, -math.inf)
    if temperature == 0 or not row.max().isfinite():
        return row > -math.inf
    values, which, counts = row.unique(return_inverse=True, return_counts=True)
    weights = ((values - values[-1]) / temperature).exp()

    def above(amounts):
        return amounts.flip(0).cumsum(0).flip(0) - amounts

    by_k, by_min = above(counts) < (top_k if top_k > 0 else math.inf), weights >= min_p
    whole = (weights * counts * {"joint": 1, "top_k_first": by_k, "min_p_first": by_k & by_min}[order]).sum()
    by_p = (above(weights * counts) < top_p * whole) | (values == values[-1]) | (top_p == 1)
    return (by_k & by_p & by_min)[which] & (row > -math.inf)


def hard_rows(vocabulary, dtype):
    """Each with its temperature, top_k, top_p and min_p."""
    generator = torch.Generator().manual_seed(0)

    def normal(deviation, mean=0.0):
        return torch.randn(vocabulary, generator=generator) * deviation + mean

    def with_(row, columns, values):
        return row.index_put((torch.tensor(columns),), torch.tensor(values, dtype=row.dtype))

    last, masked = vocabulary - 1, torch.full((vocabulary,), -math.inf)
    rows = [
        (normal(3), 0.7, 50, 0.9, 0.0),
        (normal(3), 1.0, 20, 0.6, 0.2),  # The three orders differ.
        (normal(3, -40), 1.3, 0, 0.95, 0.0),
        (normal(3), 1.0, -1, 1.0, 0.01),
        (normal(3), 1.0, 2**30, 0.8, 0.02),
        (normal(3), 1.0, vocabulary // 3, 1.0, 0.0),  # more tokens than there are groups
        (normal(1), 1.0, 0, 0.5, 0.0),  # flat, so that top_p needs every group
        (normal(3), 1.0, 0, 0.0, 0.0),
        (normal(3), 0.0, 3, 0.5, 0.5),  # greedy
        (normal(3), 1.0, 0, 1.0, 0.0),
        (normal(2).round(), 1.0, 7, 0.9, 0.0),  # ties everywhere
        (normal(0), 1.0, 5, 0.3, 1.0),  # 0 and -0
        (with_(normal(1), [3, 4, 5, last], [20, 19.5, 19.5, 19]), 1.0, 0, 0.5, 0.0),  # in one group
        (with_(normal(1), [0, 70, last], [math.nan, 9, 9]), 1.0, 1, 1.0, 0.0),
        (with_(masked, [1, last], [-3, -2]), 1.0, 10, 0.99, 0.0),
        (with_(normal(1), [9], [math.inf]), 1.0, 2, 0.5, 0.1),
        (masked, 1.0, 2, 0.5, 0.1),
    ]
    logits, *options = zip(*rows, strict=True)
    names = "temperature", "top_k", "top_p", "min_p"
    return torch.stack(logits).to(dtype), dict(zip(names, map(torch.tensor, options), strict=True))


@pytest.mark.parametrize(
    ("backend", "vocabulary", "dtype", "order"),
    [
        *(parameter(REFERENCE, 9024, torch.bfloat16, order) for order in ORDERS),
        parameter(EMULATORS[0], 9024, torch.bfloat16, "joint"),
        parameter(EMULATORS[3], 4100, torch.float32, "min_p_first"),
        *(parameter(gpu, 9024, torch.float16, order) for gpu, order in product(GPUS, ORDERS)),
        parameter(GPUS[0], 151936, torch.bfloat16, "joint"),
        parameter(GPUS[0], 50257, torch.float16, "top_k_first"),
        parameter(GPUS[0], 4100, torch.float32, "min_p_first"),
    ],
)
def test_filters_keep_what_their_definition_does(backend, vocabulary, dtype, order):
    logits, options = hard_rows(vocabulary, dtype)
    found = backend.run(truncate, logits, **options, filter_order=order).cpu()
    for row, result, *values in zip(logits, found, *options.values(), strict=True):
        assert torch.equal(result, torch.where(kept_by_definition(row, *map(float, values), order), row, -math.inf))


@pytest.mark.slow
@needs_ptxas
def test_the_search_of_a_real_vocabulary_has_no_spills_or_bank_conflicts():
    def workload(empty):
        verify(empty(64, 7, dtype=torch.int64), empty(64, 8, 151936), temperature=1.0, top_k=50, top_p=0.9, seed=0)

    assert [faults_of(program) for program in compile_calls(workload, "sm_90a")] == [{}]


@pytest.mark.parametrize(
    ("order", "kept"), [("top_k_first", [0, 1]), ("joint", [0, 1, 2]), ("min_p_first", [0])], ids=ORDERS
)
def test_the_order_says_what_top_p_is_a_share_of(order, kept):
    logits = torch.tensor([[0.4, 0.25, 0.15, 0.12, 0.08]]).log()
    top_p, min_p = (0.6, 0.5) if order == "min_p_first" else (0.8, 0.0)
    found = truncate(logits, top_k=3, top_p=top_p, min_p=min_p, filter_order=order)
    assert found[0].isfinite().nonzero()[:, 0].tolist() == kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 2.5}, "top_k: found float, expected an integer"),
        ({"top_k": -2}, "top_k: found -2, expected an integer from -1"),
        ({"top_p": 1.5}, "top_p: found 1.5, expected a number from 0 to 1"),
        ({"min_p": math.nan}, "min_p: found nan, expected a finite number"),
        ({"top_p": torch.ones(3)}, "top_p: found request count 3"),
        ({"top_k": 1, "filter_order": "sorted"}, "filter_order: found 'sorted', expected one of top_k_first, joint"),
        ({"seed": torch.arange(3)}, r"seed: found shape \[3\], expected \[1\], or one for each request"),
        ({"positions": torch.zeros(2)}, "positions: found torch.float32, expected torch.int32 or torch.int64"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draft(torch.zeros(2, 1, 8), torch.arange(2), torch.zeros(8, 4), torch.zeros(4, 8), temperature=1.0, **options)
