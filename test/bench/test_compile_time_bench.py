"""The cases that time an import and a cold compile."""

import os

import pytest

from bench.cases import compile_time
from bench.cases.first_call import in_new_process
from bench.jobs import check_and_time


@pytest.mark.slow
def test_a_compile_is_timed_in_a_new_process():
    [case] = [case for case in compile_time.CASES if case.name == "compile-append-to-pages"]
    checked, timed = check_and_time(case, case.contenders[0], "cpu")
    assert checked["correct"] and timed["seconds"]["new process"]["median"] > 0


def test_a_timed_compile_has_the_cores_that_a_users_has(monkeypatch, tmp_path):
    monkeypatch.setenv("TRILITH_COMPILE_JOBS", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    found = in_new_process("from trilith.lowering.workers import processes; print(processes())", str(tmp_path))
    assert found == min(len(os.sched_getaffinity(0)), 8)


@pytest.mark.slow
def test_importing_the_ops_imports_no_compiler():
    trial = compile_time.CASES[0].contenders[0].prepare("sm_90a")
    assert trial.check(trial.run()) == {"compilers imported": (0, 0)}
