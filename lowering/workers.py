"""Processes that compile kernels beside this one.

A worker is a new interpreter that imports only what its jobs need. `multiprocessing` would import the user's main
module or fork a process that has threads, and it refuses to start anything from a daemon process.

Workers only save time. This process takes jobs too, and takes back any that a worker fails to finish, so an error is
always raised here, as it would be without them.
"""

import atexit
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from trilith.dialect.lock import COMPILER_LOCK

T = TypeVar("T")

_MOST_PROCESSES = 8  # A program has few large kernels.
_IDLE_SECONDS = 30
_POLL_SECONDS = 0.01
_SWITCH_SECONDS = 0.0002
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class _Worker:
    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        self._started = False
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent.
            )

    def is_ready(self) -> bool:
        self._started = self._started or (self.pipe.poll(_POLL_SECONDS) and self.pipe.recv())
        return self._started

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()


_workers: list[_Worker] = []


def processes() -> int:
    """How many may compile at once, this one included. The ranks of torchrun and of pytest-xdist share the cores."""
    if chosen := os.environ.get("TRILITH_COMPILE_JOBS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise ValueError(f"TRILITH_COMPILE_JOBS: found {chosen!r}, expected a whole number from 1")
        return int(chosen)
    counts = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "PYTEST_XDIST_WORKER_COUNT"))
    peers = max([1, *(int(count) for count in counts if count.isdecimal())])
    return max(1, min(len(os.sched_getaffinity(0)) // peers, _MOST_PROCESSES))


def start(count: int = 3) -> list[_Worker]:
    """Up to `count` workers, which may still be importing the compiler. Most programs have work for three."""
    count = min(count, processes() - 1)
    _workers[:] = [worker for worker in _workers if worker.process.poll() is None]
    if sys.executable and not getattr(sys, "frozen", False):  # A frozen program is its own interpreter.
        with suppress(OSError):
            while len(_workers) < count:
                _workers.append(_Worker())
    return _workers[:count]


def run_all(function: Callable[..., T], jobs: Sequence[Sequence[Any]]) -> list[T]:
    """`function(*job)` for each job. A job starts with its IR, and the longest go first."""
    pending = deque(sorted(range(len(jobs)), key=lambda number: -len(jobs[number][0])))
    results: dict[int, T] = {}

    def feed(worker: _Worker) -> None:
        try:
            while pending and not worker.is_ready():
                pass
            for number in _drain(pending):
                worker.pipe.send((function, jobs[number]))
                results[number] = worker.pipe.recv()
        except (EOFError, OSError):
            worker.stop()

    with COMPILER_LOCK, _switching_often():
        feeders = [threading.Thread(target=feed, args=[each], daemon=True) for each in start(len(jobs) - 1)]
        try:
            for feeder in feeders:
                feeder.start()
            for number in _drain(pending):
                with suppress(ValueError):  # Raised below, so that of several errors the first kernel's comes first.
                    results[number] = function(*jobs[number])
            for feeder in feeders:
                feeder.join()
        except BaseException:
            pending.clear()
            for worker in _workers:
                worker.process.kill()
            _workers.clear()
            raise
        return [results[number] if number in results else function(*job) for number, job in enumerate(jobs)]


@contextmanager
def _switching_often() -> Iterator[None]:
    """A worker is idle while its feeder waits for the GIL, which is several times a job and by default 5 ms each."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def _drain(pending: deque[int]) -> Iterator[int]:
    with suppress(IndexError):
        while True:
            yield pending.popleft()


def serve(descriptor: int) -> None:
    """A worker's life. It ends at an error, when it has long been idle, or when the parent's end of the pipe closes."""
    from trilith.dialect.context import mlir_context  # The parent starts workers before it imports MLIR.

    pipe = Connection(descriptor)
    with mlir_context():
        pipe.send(True)
    while pipe.poll(_IDLE_SECONDS):
        function, job = pipe.recv()
        pipe.send(function(*job))


@atexit.register
def _stop_all() -> None:
    while _workers:
        _workers.pop().stop()


def _disown_all() -> None:
    """A forked child must neither talk to its parent's workers nor keep them alive."""
    for worker in _workers:
        worker.pipe.close()
        worker.process.poll()  # which finds that it is no child of this process
    _workers.clear()


os.register_at_fork(after_in_child=_disown_all)
