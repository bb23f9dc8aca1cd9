"""The checks that stand before KDA's forward and decoding timings."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2]))

from bench.cases import kda


@pytest.mark.parametrize(
    "case", [kda.forward_case(2, 9, 3, "slow"), kda.decoding_case(2, 3)], ids=lambda case: case.name
)
def test_the_check_tells_right_from_wrong(case):
    trial = case.contenders[0].prepare(case.inputs(torch.Generator().manual_seed(0)))

    def failures(*results):
        return [name for name, error in trial.check(results).items() if not error.passes]

    output, state = trial.run()
    assert failures(output, state) == []
    assert failures(output, state.mT) == ["state"]
    assert failures(output.roll(1, 2), state) == ["o"]
    output[0, 0, 1, 0] = torch.nan
    assert failures(output, state) == ["o"]
