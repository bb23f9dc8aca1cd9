"""The checks that stand before the timings of an engine's calls."""

from dataclasses import replace

import pytest
import torch

from bench import precompile
from bench.cases import dspark_verify, serving_prefill, serving_steps
from test.bench.test_bench import passes, trial_of

PREFILL = serving_prefill.prefill_case((70, 64, 3), 2)
DECODE, VERIFY = (serving_steps.step_case(3, length, heads=2) for length in (1, 4))


def failures(errors):
    return [name for name, error in errors.items() if not error.passes]


@pytest.mark.parametrize("case", [PREFILL, DECODE, VERIFY], ids=lambda case: case.name)
def test_each_result_is_judged(case):
    run, check = trial_of(case)
    results = run()
    assert failures(check(results)) == []
    for name, each in results.items():
        assert failures(check(results | {name: each.roll(1, -1)}))[0] == name


@pytest.mark.parametrize(("case", "failure"), [(PREFILL, "other slots"), (DECODE, "other slots"), (VERIFY, "pool")])
def test_a_write_to_a_slot_of_nobodys_is_seen(case, failure):
    def spoilt(x):
        trial = case.contenders[0].prepare(x)
        x.pool[0, 1, 2, 3] += 1
        return trial

    run, check = trial_of(replace(case, contenders=(replace(case.contenders[0], prepare=spoilt),)))
    assert failures(check(run())) == [failure]


def test_prefill_without_a_pool_is_judged():
    run, check = trial_of(PREFILL, 1)
    output, states = run()
    assert passes(check((output, states)))
    assert failures(check((output, states.roll(1, 0)))) == ["state"]


def test_filtered_verification_is_told_from_unfiltered():
    case = dspark_verify.verify_case(64, 300)
    ours, unfiltered, peer = trials = [trial_of(case, number) for number in range(3)]
    assert all(passes(check(run())) for run, check in trials)
    assert "wrong tokens" in failures(ours.check(unfiltered.run()))
    accepted, tokens = peer.run()
    first_only = tokens.where(torch.arange(8) == 0, -1)
    assert failures(peer.check((0 * accepted, first_only))) == ["acceptance"]


def test_each_program_is_compiled_ahead():
    cases = serving_prefill.CASES[0], *serving_steps.CASES, *dspark_verify.CASES
    uses = precompile.first_uses([(case, case.contenders[0]) for case in cases], "sm_90a")
    assert [use.case.name.split("-")[1] for use in uses] == ["prefill", "decode", "verify", "verify", "filtered"]
