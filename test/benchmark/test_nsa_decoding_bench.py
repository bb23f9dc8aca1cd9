"""The checks that stand before NSA's decoding timings."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2]))

from bench.cases.nsa_decoding import decoding_case


@pytest.mark.parametrize(("new", "contender"), [(1, 0), (1, 1), (1, 2), (3, 0)])
def test_a_right_step_passes_and_a_wrong_one_fails(new, contender):
    case = decoding_case("small", batch=2, context=1280, new=new)
    trial = case.contenders[contender].prepare(case.inputs(torch.Generator().manual_seed(0)))
    output = trial.run()
    assert all(error.passes for error in trial.check(output).values())
    assert not trial.check(output * 1.03)["o"].passes
