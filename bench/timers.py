"""The ways to time a call. Every contender of a case is timed in the same ones."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.case import Timer
from trilith._tools.timing import gpu_samples

_SECONDS = 0.5  # to spend on the samples of one timer
_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 100
_LONG_CALL, _LONG_CALLS = 0.15, 1.5  # A call of more seconds than the first repeats only within the second.
_FLUSH_BYTES = 256 << 20  # several times any L2
_LONGEST_PAUSE, _CYCLES_PER_SECOND = 0.003, 2e9
_CALLS_IN_GRAPH = 20
_CALLS_IN_BATCH, _BATCHES = 100, 50  # A batch is too short to fill the launch queue, so the host never waits.
_PROFILED_CALLS = 5


def _on_gpu(run: Callable[[], Any], before: Callable[[], Any] = lambda: None) -> list[float]:
    sample = partial(gpu_samples, run, before)
    (first,) = sample(1)
    if first > _LONG_CALL:  # The check has warmed the call up, and so long a time varies little.
        return [first, *sample(min(int(_LONG_CALLS / first), 2))]
    estimate = min(first, *sample(2))
    return sample(min(max(int(_SECONDS / estimate), _FEWEST_SAMPLES), _MOST_SAMPLES))


def _with_cold_cache(run: Callable[[], Any]) -> list[float]:
    """Before each call the GPU spins for as long as the host takes to issue it, so that only its own time counts."""
    flushed = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    pause = min(time.perf_counter() - start, _LONGEST_PAUSE)

    def before() -> None:
        torch.cuda._sleep(int(pause * _CYCLES_PER_SECOND))  # type: ignore[no-untyped-call]
        flushed.zero_()

    return _on_gpu(run, before)


def _in_graph(run: Callable[[], Any]) -> list[float]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # cuBLAS sets up each stream on its first use, which must not be captured.
        run()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_CALLS_IN_GRAPH):
            run()
    return [seconds / _CALLS_IN_GRAPH for seconds in _on_gpu(graph.replay)]


def _on_host(run: Callable[[], Any]) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < _FEWEST_SAMPLES or (len(samples) < _BATCHES and time.perf_counter() < deadline):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS_IN_BATCH):
            run()
        samples.append((time.perf_counter() - start) / _CALLS_IN_BATCH)
    torch.cuda.synchronize()
    return samples


COLD_L2 = Timer("GPU, cold L2", _with_cold_cache, has_floor=True)
GRAPH = Timer("graph, warm L2", _in_graph)
HOST = Timer("host", _on_host)


def seconds_by_kernel(run: Callable[[], Any]) -> dict[str, float]:
    """What each kernel takes of one call, in the order of their first launches.

    A kernel that starts early, and waits for the one before it, is counted from that one's end.
    """
    run()
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        for _ in range(_PROFILED_CALLS):
            run()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
    if not kernels:
        raise RuntimeError("the profiler saw no kernel")
    seconds: dict[str, float] = defaultdict(float)
    busy_until = -math.inf
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        start, end = max(kernel.time_range.start, busy_until), max(kernel.time_range.end, busy_until)
        seconds[kernel.name] += (end - start) / 1e6 / _PROFILED_CALLS
        busy_until = end
    return dict(seconds)
