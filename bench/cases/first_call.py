"""What a new process waits for its first NSA result: importing trilith, compiling or reading the cache, and loading."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.case import TRILITH, Case, Contender, Draw, Error, Timer, Trial
from bench.cases import nsa_contenders, nsa_problem

_SECONDS_ALLOWED = 80  # A hung kernel must not outlive the benchmark.

# The benchmarks' own processes compile on one core each, but a timed compile has the default that a user's has.
EVERY_CORE = {"TRILITH_COMPILE_JOBS": ""}

# This module brings the ops along, so their import is timed before it.
_CODE = """
import time, torch
start = time.perf_counter()
import trilith.nsa
importing = time.perf_counter() - start
from {module} import first_call
first_call({tokens}, {draw.device!r}, {draw.dtype}, importing)
"""


def _code(tokens: int, draw: Draw) -> str:
    """The new process makes its own tensors."""
    return _CODE.format(module=__name__, tokens=tokens, draw=draw)


def first_call(tokens: int, device: str, dtype: torch.dtype, importing: float) -> None:
    """Runs in the new process. Importing torch and starting the GPU are not counted."""
    x = nsa_problem.inputs(nsa_problem.Shape(tokens), Draw(device, dtype, seed=0))
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    trial = nsa_contenders.forward(nsa_contenders.TRILITH_NSA, x)
    output = trial.run()
    synchronize()
    print(json.dumps({"seconds": importing + time.perf_counter() - start, "errors": trial.check(output)}))


def in_new_process(code: str, cache: str) -> Any:
    """The driver keeps a cache of its own, of the PTX that it has assembled."""
    caches = {"TRILITH_CACHE_DIR": str(Path(cache, "trilith")), "CUDA_CACHE_PATH": str(Path(cache, "driver"))}
    environment = os.environ | caches | EVERY_CORE
    command, root = [sys.executable, "-c", code], Path(__file__).parents[2]
    done = subprocess.run(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, check=True, timeout=_SECONDS_ALLOWED
    )
    return json.loads(done.stdout.splitlines()[-1])


def errors_of(result: Any) -> dict[str, Error]:
    return {name: Error(*error) for name, error in result["errors"].items()}


def _cold(code: str) -> Trial:
    def run() -> Any:
        with tempfile.TemporaryDirectory(prefix="trilith-bench-") as cache:
            return in_new_process(code, cache)

    return Trial(run, errors_of)


def _warm(code: str) -> Trial:
    """The run that is checked, which comes first, fills the cache."""
    cache = tempfile.TemporaryDirectory(prefix="trilith-bench-")  # removed along with the trial
    return Trial(lambda: in_new_process(code, cache.name), errors_of)


def _as_reported(run: Callable[[], Any]) -> list[float]:
    result = run()
    if not all(error.passes for error in errors_of(result).values()):
        raise RuntimeError(f"the timed process gave a wrong result: {result['errors']}")
    return [result["seconds"]]


NEW_PROCESS = Timer("new process", _as_reported)


def first_call_case(tokens: int, *, warm: bool) -> Case:
    state = "warm" if warm else "cold"
    return Case(
        name=f"first-call-{state}",
        description=f"importing trilith and one parallel_nsa of {tokens} tokens, with {state} disk caches",
        inputs=partial(_code, tokens),
        contenders=(Contender(TRILITH, _warm if warm else _cold),),
        timers=(NEW_PROCESS,),
    )


CASES = (first_call_case(8192, warm=False), first_call_case(8192, warm=True))
