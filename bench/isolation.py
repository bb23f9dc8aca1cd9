"""Running jobs in another process, so that one which raises, crashes or hangs costs only its own results.

A job is a generator of findings. Jobs share a process while all goes well, since torch takes seconds to start. After a
failure the rest get a new one, because a faulty kernel spoils the GPU's context.
"""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

Finding: TypeAlias = dict[str, Any]
Job: TypeAlias = Callable[[], Iterator[Finding]]

_SECONDS_TO_EXIT = 10


def run_isolated(jobs: Sequence[Job], timeout: float) -> Iterator[tuple[int, Finding]]:
    """Each finding as it arrives, with its job's number. The last finding of a job that fails has a `failure`."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    number = 0
    while number < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(jobs[number:], sender))
        worker.start()
        sender.close()
        try:
            failed = False
            while number < len(jobs) and not failed:
                finding = _receive(receiver, worker, timeout)
                if finding is not None:
                    failed = "failure" in finding
                    yield number, finding
                number += finding is None or failed
        finally:
            worker.kill()
            worker.join(_SECONDS_TO_EXIT)
            receiver.close()


def _receive(receiver: Connection, worker: Any, timeout: float) -> Finding | None:
    """None marks the end of a job."""
    if not receiver.poll(timeout):
        return {"failure": f"no progress in {timeout:g} s"}
    try:
        finding: Finding | None = receiver.recv()
    except EOFError:
        worker.join(_SECONDS_TO_EXIT)
        return {"failure": f"the process ended with status {worker.exitcode}"}
    return finding


def _work(jobs: Sequence[Job], sender: Connection) -> None:
    try:
        for job in jobs:
            for finding in job():
                sender.send(finding)
            sender.send(None)
    except Exception as error:
        sender.send({"failure": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()})
