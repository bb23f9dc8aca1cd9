"""What torchrun starts: `each_rank.py FOLDER CHECK...` runs the checks, and writes how each ended into the folder."""

import fcntl
import gc
import importlib
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

from torch import distributed

from trilith._runtime import cache


def outcome(check):
    module, name = check.split(".")
    try:
        getattr(importlib.import_module(f"test.integrations.distributed.{module}"), name)()
    except BaseException:  # pytest's failures are not Exceptions.
        return traceback.format_exc()
    return "passed"


def compile_in_turn(lock, fetch=cache.fetch_parts):
    """The ranks need the same programs at the same moment. This way one compiles each, and the others read it."""

    def locked(*arguments):
        with lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return fetch(*arguments)

    cache.fetch_parts = locked


class GlooOnOneThread(distributed.ProcessGroupGloo):
    """torch 2.13's two threads both assign the name of the last collective, with no lock, and can corrupt the heap."""

    def __init__(self, store, rank, size, timeout):
        options = self._Options()
        options._devices, options._timeout, options._threads = [self.create_device(interface="lo")], timeout, 1
        super().__init__(store, rank, size, options)


if __name__ == "__main__":
    gc.disable()  # A rank is short-lived, and would spend a tenth of its time there.
    folder, *checks = sys.argv[1:]
    compile_in_turn(Path(folder, "lock"))
    distributed.distributed_c10d.ProcessGroupGloo = GlooOnOneThread
    distributed.init_process_group("gloo", timeout=timedelta(minutes=3))
    outcomes = {check: outcome(check) for check in checks}
    Path(folder, f"{distributed.get_rank()}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()
