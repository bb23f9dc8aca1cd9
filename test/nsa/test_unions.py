"""On sm_90a neighbouring tokens walk the union of their lists together, and no token may notice the others."""

import math
from dataclasses import replace

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, bits, on
from test.nsa.cases import BF16, GIVEN, Case, train, train_and_judge
from trilith import nsa

on_hopper = on(EMULATORS[0], GPUS[0])

# 32 tokens share a walk, which takes every bit of a mask, and 4 of them share a warp.
GROUP_4 = replace(GIVEN, name="group-4", heads=(4, 1), keys=110, queries=37)

CASES = [
    GROUP_4,
    replace(GROUP_4, name="ragged-batch", batch=2, keys=35, queries=None),
    Case("group-8-own-lists", heads=(8, 1), keys=150, queries=27, slots=6, window=40, scale=-0.3),
    replace(GIVEN, name="packed", heads=(16, 2), keys=(75, 0, 1, 40), queries=(19, 0, 1, 5), counts=True, **BF16),
    replace(GIVEN, name="group-64-block-80", heads=(64, 1), keys=242, queries=5, block_size=80, slots=3),
    replace(GIVEN, name="one-slot-block-5", heads=(8, 1), keys=23, queries=17, block_size=5, slots=1),
]


@on_hopper
@pytest.mark.parametrize("case", CASES, ids=str)
def test_training(backend, case):
    train_and_judge(backend, case.arguments())


@on(EMULATORS[0])
def test_a_block_that_all_tokens_chose_is_fetched_once(backend):
    def loaded(choosers):
        arguments = replace(GROUP_4, queries=32).arguments()
        arguments["block_indices"].fill_(-1)[0, :choosers, 0, 1] = 2
        with backend.selected() as run:
            nsa.parallel_nsa(**arguments)
        return run.bytes_loaded

    assert loaded(0) < loaded(1) == loaded(32)


@on(REFERENCE, EMULATORS[0], GPUS[0])
@pytest.mark.parametrize("entries", [[1, 1, -1, -1], [3, 3, 3, 3], [2**31 - 1, -(2**31), 2, 2]], ids=str)
def test_a_bad_list_changes_no_other_token(backend, entries):
    arguments, bad = GROUP_4.arguments(), [0, 6, 30]
    output, _, found = train(backend, arguments)
    arguments["block_indices"][0, bad] = torch.tensor(entries, dtype=torch.int32)
    changed, _, again = train(backend, arguments)
    others = [token for token in range(GROUP_4.queries) if token not in bad]
    assert torch.equal(changed[:, others], output[:, others])
    assert torch.equal(again["q"][:, others], found["q"][:, others])


@on_hopper
def test_nan_in_a_query_or_an_unchosen_block_reaches_no_other_token(backend):
    arguments = GROUP_4.arguments()
    arguments["block_indices"][arguments["block_indices"] == 1] = -1
    clean = backend.run(nsa.parallel_nsa, **arguments)
    arguments["k"][:, 16:32] = arguments["v"][:, 16:32] = arguments["q"][:, 5] = math.nan
    others = [token for token in range(GROUP_4.queries) if token != 5]
    assert torch.equal(bits(backend.run(nsa.parallel_nsa, **arguments)[:, others]), bits(clean[:, others]))
