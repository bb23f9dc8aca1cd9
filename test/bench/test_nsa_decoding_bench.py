"""The checks that stand before NSA's decoding timings."""

import pytest

from bench.cases.nsa_decoding import decoding_case
from bench.jobs import prepare


@pytest.mark.parametrize(("new", "contender"), [(1, 0), (1, 1), (1, 2), (3, 0)])
def test_a_right_step_passes_and_a_wrong_one_fails(new, contender):
    case = decoding_case("small", batch=2, context=1280, new=new)
    trial = prepare(case, case.contenders[contender], "cpu")
    output = trial.run()
    assert all(error.passes for error in trial.check(output).values())
    assert not trial.check(output * 1.03)["o"].passes
