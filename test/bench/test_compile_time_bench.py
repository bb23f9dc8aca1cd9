"""The cases that time an import and a cold compile."""

import pytest

from bench.cases import compile_time
from bench.jobs import check_and_time


@pytest.mark.slow
def test_a_compile_is_timed_in_a_new_process():
    [case] = [case for case in compile_time.CASES if case.name == "compile-append-to-pages"]
    checked, timed = check_and_time(case, case.contenders[0], "cpu")
    assert checked["correct"] and timed["seconds"]["new process"]["median"] > 0


@pytest.mark.slow
def test_importing_the_ops_imports_no_compiler():
    trial = compile_time.CASES[0].contenders[0].prepare("sm_90a")
    assert trial.check(trial.run()) == {"compilers imported": (0, 0)}
