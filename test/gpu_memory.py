"""How pytest's workers share one GPU's memory: 16 of them fit in 80 GB.

A test that may take over a gibibyte says how many, with the marker `gpu_memory`. Those that take a few run side by
side. One that takes more runs beside no other marked test.
"""

import fcntl
import gc
from contextlib import ExitStack, contextmanager

import pytest
import torch

A_FEW = 4  # gibibytes
_KEPT_BYTES = 256 << 20  # what torch's allocator may hold on to between tests


@contextmanager
def turn(folder, alone):
    """Whoever waits holds the queue, so that tests which come later cannot keep it waiting."""
    with open(folder / "turn.lock", "a+") as lock:
        with open(folder / "queue.lock", "a+") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A child that was forked meanwhile has the file open too.


@contextmanager
def room_for(test, folder):
    with ExitStack() as stack:
        if marker := test.get_closest_marker("gpu_memory"):
            [gibibytes] = marker.args
            if torch.cuda.get_device_properties(0).total_memory < (gibibytes + 1) << 30:
                pytest.skip(f"needs {gibibytes} GiB of GPU memory")
            stack.enter_context(turn(folder, alone=gibibytes > A_FEW))
        yield
        if torch.cuda.memory_reserved() > _KEPT_BYTES:
            gc.collect()
            torch.cuda.empty_cache()
