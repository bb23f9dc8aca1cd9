"""Calls in other processes, so that one which raises, crashes or hangs costs only itself."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

import torch

_PRELOADED = ["trilith._tools.capture", "trilith._runtime.compiler", "trilith.lowering.machine_code", "torch._dynamo"]
_SECONDS_TO_EXIT = 10
_MOST_PROCESSES = 16


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None
    traceback: str = ""


class _Job(NamedTuple):
    label: Any
    timeout: float
    deadline: float


class _Worker:
    def __init__(self, context: Any, device: str) -> None:
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, dict(os.environ), device), daemon=True)
        self.process.start()
        theirs.close()
        self.job: _Job | None = None

    def outcome(self, job: _Job) -> Outcome | None:
        if not self.pipe.poll():
            return Outcome(failure=f"no result in {job.timeout:.3g} s") if time.monotonic() > job.deadline else None
        try:
            outcome: Outcome = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(_SECONDS_TO_EXIT)
            return Outcome(failure=f"the process ended with status {self.process.exitcode}")
        return outcome

    def stop(self) -> None:
        self.process.kill()
        self.process.join(_SECONDS_TO_EXIT)
        self.pipe.close()


class Pool:
    """A worker is replaced after any failure, because a faulty kernel spoils the GPU's context."""

    def __init__(self, size: int, device: str = "cpu") -> None:
        # A fork saves the seconds that the imports take, but CUDA does not survive one.
        self._context: Any = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        self._context.set_forkserver_preload(_PRELOADED)
        self._size, self._device, self._workers = size, device, [_Worker(self._context, device)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._workers:
            self._workers.pop().stop()

    @property
    def pipes(self) -> list[Connection]:
        """Of the workers that are busy."""
        return [worker.pipe for worker in self._workers if worker.job]

    @property
    def has_room(self) -> bool:
        return len(self.pipes) < self._size

    def submit(self, label: Any, call: Callable[[], Any], timeout: float) -> None:
        for dead in [each for each in self._workers if not (each.job or each.process.is_alive())]:
            self._retire(dead)
        if len(self.pipes) == len(self._workers):
            self._workers.append(_Worker(self._context, self._device))
        worker = next(each for each in self._workers if not each.job)
        worker.job = _Job(label, timeout, time.monotonic() + timeout)
        worker.pipe.send(call)

    def finished(self) -> Iterator[tuple[Any, Outcome]]:
        for worker in list(self._workers):
            if (job := worker.job) and (outcome := worker.outcome(job)):
                worker.job = None
                if outcome.failure:
                    self._retire(worker)
                yield job.label, outcome

    def map(self, calls: Sequence[Callable[[], Any]], timeout: float) -> Iterator[Outcome]:
        """In the order of the calls."""
        waiting, done = list(enumerate(calls)), dict[int, Outcome]()
        for number in range(len(calls)):
            while number not in done:
                while waiting and self.has_room:
                    self.submit(*waiting.pop(0), timeout)
                wait_for(self)
                done.update(self.finished())
            yield done.pop(number)

    def abandon(self) -> None:
        """Ends the calls that are running."""
        for worker in [each for each in self._workers if each.job]:
            self._retire(worker)

    def _retire(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.stop()
        if not self._workers:  # The next one can start while there is nothing to do.
            self._workers.append(_Worker(self._context, self._device))


def wait_for(*pools: Pool) -> None:
    """Returns when a call ends, or soon enough to watch the clock."""
    wait([pipe for pool in pools for pipe in pool.pipes], timeout=0.1)


def spare_cores() -> int:
    """One is left to the process that drives the GPU."""
    return min(max(len(os.sched_getaffinity(0)) - 1, 1), _MOST_PROCESSES)


def _serve(pipe: Connection, environment: dict[str, str], device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what an interrupt means.
    os.environ.clear()  # A fork has the variables of the time when its server started.
    os.environ.update(environment, TRILITH_COMPILE_JOBS="1", TRILITH_QUIET="1")  # The pool fills the cores.
    torch.zeros(1, device=device)  # A GPU takes seconds to start, which need not wait for the first call.
    while True:
        try:
            call = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(Outcome(call()))
        except Exception as error:
            pipe.send(Outcome(None, f"{type(error).__name__}: {error}", traceback.format_exc()))
