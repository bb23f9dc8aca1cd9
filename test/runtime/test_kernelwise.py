"""Compiling kernel by kernel, here and in workers."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import trilith
from test.runtime import simt_programs
from trilith import nsa
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_module
from trilith.dialect.printing import print_module
from trilith.lowering import kernelwise, workers
from trilith.lowering.machine_code import assemble
from trilith.lowering.pipeline import lower

X = torch.empty(1, 64, 1, 16, dtype=torch.float16, device="meta")


def pooled_twice(x):
    return nsa.compress(x, 2), nsa.compress(x, 4)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("trilith._runtime.program._programs", {})


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setenv("TRILITH_COMPILE_JOBS", "2")
    [started] = workers.start(1)
    while not started.is_ready():
        pass
    yield started
    workers._stop_all()


def test_the_kernels_link_to_what_the_whole_module_gives(worker):
    text = trilith.compile(pooled_twice, X, target="sm_90a").ir("tile")
    program = trilith.compile(text)
    with mlir_context():
        module = parse_module(text)
        for stage in ("scheduled", "simt", "llvm"):
            lower(module, stage)
            assert program.ir(stage) == print_module(module)
        assert [each.assembly for each in program.kernels] == [each.assembly for each in assemble(module)]
    assert len(program.kernels) == 2 and worker.process.poll() is None


def test_programs_share_kernels_and_print_nothing(monkeypatch):
    monkeypatch.setattr("trilith._runtime.compiler.print_module", lambda *_: pytest.fail("printed"))
    first, _ = trilith.compile(pooled_twice, X, target="sm_80").kernels
    for job in ("kernel_to_simt", "machine_code"):
        monkeypatch.setattr(kernelwise, job, lambda *_: pytest.fail("compiled again"))
    assert trilith.compile(lambda other: nsa.compress(other, 2), X, target="sm_80").kernels == (first,)


def in_turn(marker, parent, action):
    """The parent's first job lasts until the worker has taken one."""
    if os.getpid() != parent:
        Path(marker).touch()
        if action == "die":
            os._exit(1)
    while not os.path.exists(marker):
        time.sleep(0.01)
    if action == "fail":
        with mlir_context():
            parse_module(simt_programs.add_twice().replace("simt.kernel", "simt.colonel"), "written.mlir")
    return os.getpid()


@pytest.mark.slow
@pytest.mark.parametrize("action", ["work", "die", "fail"])
def test_the_parent_takes_back_what_a_worker_does_not_finish(worker, tmp_path, action):
    jobs = [(str(tmp_path / "marker"), os.getpid(), action)] * 2
    if action == "fail":
        with pytest.raises(trilith.CompileError, match=r"written.mlir:\d+:\d+: error: .* belongs inside"):
            workers.run_all(in_turn, jobs)
    else:
        others = {worker.process.pid} if action == "work" else set()
        assert set(workers.run_all(in_turn, jobs)) - {os.getpid()} == others


@pytest.mark.parametrize(
    ("cores", "variables", "count"),
    [
        (1, {}, 1),
        (3, {}, 3),
        (96, {}, 8),
        (8, {"PYTEST_XDIST_WORKER_COUNT": "8"}, 1),
        (16, {"LOCAL_WORLD_SIZE": "4"}, 4),
        (1, {"TRILITH_COMPILE_JOBS": "12"}, 12),
    ],
)
def test_processes_take_only_their_share_of_the_cores(monkeypatch, cores, variables, count):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert workers.processes() == count


# It has no guard for `__main__`, and ends without running its exit handlers.
_SCRIPT = """
import multiprocessing, os, threading, time, torch, trilith
from trilith import nsa
from trilith.dialect.context import mlir_context
from trilith.lowering import workers

print("imported", flush=True)

def compile(size):
    x = torch.empty(1, 64, 1, size, dtype=torch.float16, device="meta")
    assert len(trilith.compile(lambda x: (nsa.compress(x, 2), nsa.compress(x, 4)), x, target="sm_80").kernels) == 2
    [worker] = workers._workers
    while not worker.is_ready():
        pass
    worker.pipe.send((eval, ["'torch' in __import__('sys').modules"]))
    print(worker.process.pid, worker.pipe.recv(), flush=True)

def hold():
    with mlir_context():
        held.set()
        time.sleep(0.2)

compile(16)
held = threading.Event()
threading.Thread(target=hold).start()
held.wait()
child = multiprocessing.get_context("fork").Process(target=compile, args=[32], daemon=True)
child.start()
child.join()
os._exit(child.exitcode)
"""


@pytest.mark.slow
def test_a_script_and_its_forked_daemon_compile_and_leave_no_workers(tmp_path):
    (script := tmp_path / "script.py").write_text(_SCRIPT)
    environment = os.environ | {"TRILITH_COMPILE_JOBS": "2"}
    done = subprocess.run([sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True, check=True)
    first, *lines = map(str.split, done.stdout.splitlines())
    assert first == ["imported"] and [has_torch for _, has_torch in lines] == ["False", "False"]

    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + workers._IDLE_SECONDS / 2
    while any(is_running(pid) for pid, _ in lines):
        assert time.monotonic() < deadline
        time.sleep(0.05)
