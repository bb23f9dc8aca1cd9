"""Jobs that go wrong in each way that a kernel or a peer can. They run in another process, which imports them."""

import os
import time


def succeeds():
    yield {"process": os.getpid()}


def raises():
    yield {"before": True}
    raise ValueError("no such kernel")


def crashes():
    yield {"before": True}
    os._exit(3)


def hangs():
    yield {"before": True}
    time.sleep(600)
