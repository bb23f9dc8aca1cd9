"""What is done with one contender of one case."""

import gc
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, TypeAlias

import torch

import trilith
from bench.case import Case, Contender, Draw, Trial
from bench.libraries import UnavailableError
from bench.timers import seconds_by_kernel
from bench.triton_tuning import shorten_trials

Finding: TypeAlias = dict[str, Any]
Job: TypeAlias = Callable[[], Iterator[Finding]]

_POISON_BYTES = 4 << 30


def attempt(job: Job, contender: Contender, device: str) -> Iterator[Finding]:
    """Runs a job if its library loads. A failure that leaves the GPU usable does not cost the process."""
    try:
        if contender.library:
            yield {"library": contender.library.load()}
        yield from job()
    except UnavailableError as error:
        yield {"unavailable": str(error)}
    except Exception as error:
        yield {"failure": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        torch.ones(1, device=device).item()  # raises if a kernel has spoilt the context


def check_and_time(case: Case, contender: Contender, device: str = "cuda") -> Iterator[Finding]:
    """A wrong result is still timed, which helps to find the fault. The report gives it no ratio."""
    trial = prepare(case, contender, device)
    if device == "cuda":
        _poison_free_memory()
    errors = trial.check(trial.run())
    correct = bool(errors) and all(error.passes for error in errors.values())
    yield {"correct": correct, "errors": {name: error._asdict() for name, error in errors.items()}}
    if case.measures_memory and device == "cuda":
        yield {"peak_bytes": _peak_bytes(trial)}
    times = {}
    for timer in case.timers:
        samples = sorted(timer.measure(trial.run))
        tenth = len(samples) // 10
        spread = {"low": samples[tenth], "high": samples[-1 - tenth], "samples": len(samples)}
        times[timer.name] = {"median": median(samples), **spread}
        yield {"seconds": times}


def break_down(case: Case, contender: Contender) -> Iterator[Finding]:
    yield {"kernels": seconds_by_kernel(prepare(case, contender, "cuda").run)}


def prepare(case: Case, contender: Contender, device: str) -> Trial:
    """One seed, so that every contender gets the same inputs."""
    if device == "cuda":
        gc.collect()
        if contender.slow:
            shorten_trials()
    inputs = case.inputs(Draw(device, case.dtype, seed=0))
    if contender.target is None:
        return contender.prepare(inputs)
    run, check = _for_target(contender.target, contender.prepare, inputs)
    return Trial(partial(_for_target, contender.target, run), partial(_for_target, contender.target, check))


def _for_target(target: str, function: Callable[..., Any], *arguments: object) -> Any:
    with trilith.target(target):
        return function(*arguments)


def _peak_bytes(trial: Trial) -> int:
    """The most that a warm call holds at once beyond its inputs."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trial.run()
    return torch.cuda.max_memory_allocated() - before


def _poison_free_memory() -> None:
    """Leaves NaNs where torch will put the next outputs, which might otherwise hold a peer's right answer."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    torch.full((min(_POISON_BYTES, free // 4),), 0xFF, dtype=torch.uint8, device="cuda")
