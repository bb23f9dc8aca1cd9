"""The checks that stand before the timings of whole graphs."""

import pytest
from torch.utils._pytree import tree_map

from bench.cases import graphs
from bench.jobs import prepare


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "number"),
    [(graphs.window_case(32, 16, 16), 0), (graphs.hybrid_case(32, 16, 8), 1)],
    ids=["program", "eager"],
)
def test_the_check_tells_right_from_wrong(case, number):
    trial = prepare(case, case.contenders[number], "cpu")
    results = trial.run()
    assert all(error.passes for error in trial.check(results).values())
    assert not any(error.passes for error in trial.check(tree_map(lambda each: each * 1.02, results)).values())
