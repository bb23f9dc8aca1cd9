"""Source locations that point at the Python line of a kernel body."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from trilith.dialect.mlir import ir

_authoring = ContextVar("authoring", default=False)
_BUILDERS = ("trilith.dialect.", "trilith.language.", "trilith._driver.extension", "contextlib")


@contextmanager
def authoring() -> Iterator[None]:
    """Within this block, new ops are located at the nearest caller outside the builders."""
    token = _authoring.set(True)
    try:
        yield
    finally:
        _authoring.reset(token)


def authored_location() -> ir.Location | None:
    """None outside `authoring`, which leaves an op the location of the enclosing `with`."""
    frame = inspect.currentframe() if _authoring.get() else None
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(_BUILDERS):
            return ir.Location.file(frame.f_code.co_filename, frame.f_lineno, 0)
        frame = frame.f_back
    return None
