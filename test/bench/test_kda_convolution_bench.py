"""The checks that stand before the convolution's timings."""

import sys
from types import SimpleNamespace

import pytest

from bench import precompile
from bench.cases.kda_convolution import CASES, convolution_case
from bench.jobs import prepare
from trilith.kda import causal_conv1d


@pytest.mark.parametrize("backward", [False, True])
def test_every_contender_is_judged(backward, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.modules.causal_conv1d.ops", SimpleNamespace(causal_conv1d=causal_conv1d))
    case = convolution_case((2, 9), 130, backward=backward)
    for contender in case.contenders:
        run, check = prepare(case, contender, "cpu")
        results = run()
        wrong = [each * 1.1 for each in results if each is not None] if contender.name != "copy" else results * 1.1
        assert all(error.passes for error in check(results).values())
        assert not any(error.passes for error in check(wrong).values())
        assert contender.name != "copy" or 2 * results.nbytes == case.work.bytes


def test_each_program_is_compiled_ahead():
    assert len(precompile.first_uses([(case, case.contenders[0]) for case in CASES], "sm_90a")) == 4
