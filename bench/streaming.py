"""A generator that runs in a worker, so that what it has given survives a crash or a hang."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from trilith._tools.workers import Outcome, Pool

_running: Iterator[Any] = iter(())  # in the worker


def stream(pool: Pool, generator: Callable[[], Iterator[Any]], timeout: float) -> Iterator[Outcome]:
    """Each value as it comes, up to a failure or a None. The timeout is for one value. The pool must be idle."""
    [outcome] = pool.map([partial(_start, generator)], timeout)
    while outcome.value is not None:
        yield outcome
        [outcome] = pool.map([_resume], timeout)
    if outcome.failure:
        yield outcome


def _start(generator: Callable[[], Iterator[Any]]) -> Any:
    global _running
    _running = generator()
    return _resume()


def _resume() -> Any:
    return next(_running, None)
