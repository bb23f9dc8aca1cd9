"""The checks of DSpark's benchmark cases tell right from wrong."""

import pytest
import torch

from test.bench.test_bench import passes, trial_of

from bench.cases.dspark_draft import draft_case  # isort: skip
from bench.cases.dspark_schedule import schedule_case  # isort: skip


@pytest.mark.parametrize("contender", [0, 1])
@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_the_draft_check(contender, temperature):
    trial = trial_of(draft_case(16, 512, torch.bfloat16, temperature), contender)
    tokens = trial.run()
    assert passes(trial.check(tokens))
    assert not passes(trial.check(tokens.roll(1, 0)))


@pytest.mark.parametrize("contender", [0, 1])
@pytest.mark.parametrize("shape", [(128, 7), (4096, 16)], ids=str)
def test_the_schedule_check(contender, shape):
    trial = trial_of(schedule_case(*shape), contender)
    lengths, *others = trial.run()
    assert passes(trial.check((lengths, *others)))
    assert not passes(trial.check((lengths.roll(1), *others)))
