"""Telling the user that a call is slow because it compiles."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 2.0
_GAP_SECONDS = 1.0  # Steps that follow each other this closely are one compile.

_began = _ended = -math.inf
_depth = 0
_said = False


@contextlib.contextmanager
def announcing() -> Iterator[None]:
    """Around each step of a compile, under the compiler's lock."""
    global _began, _ended, _depth, _said
    if not _depth and time.monotonic() - _ended > _GAP_SECONDS:
        _began, _said = time.monotonic(), False
    timer = threading.Timer(_began + _PATIENCE_SECONDS - time.monotonic(), _say)
    if not (_depth or _said or os.environ.get("TRILITH_QUIET", "0") not in ("", "0")):
        timer.start()
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        timer.cancel()
        if timer.is_alive():
            timer.join()
        _ended = time.monotonic()


def _say() -> None:
    global _said
    _said = True
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Standard error may be missing or closed.
        sys.stderr.write("trilith: compiling kernels, which the cache will keep (TRILITH_QUIET=1 hides this line)\n")
        sys.stderr.flush()
