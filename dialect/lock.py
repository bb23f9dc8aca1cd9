"""The lock under which a process compiles, since neither an MLIR context nor llvmlite serves two threads at once."""

import os
import threading

COMPILER_LOCK = threading.RLock()

# A fork waits for the compile of another thread. Else the child would get it half done, and the lock held for ever.
os.register_at_fork(
    before=COMPILER_LOCK.acquire, after_in_parent=COMPILER_LOCK.release, after_in_child=COMPILER_LOCK.release
)
