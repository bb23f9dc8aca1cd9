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


if __name__ == "__main__":
    gc.disable()  # A rank is short-lived, and would spend a tenth of its time there.
    folder, *checks = sys.argv[1:]
    compile_in_turn(Path(folder, "lock"))
    distributed.init_process_group("gloo", timeout=timedelta(minutes=3))
    outcomes = {check: outcome(check) for check in checks}
    Path(folder, f"{distributed.get_rank()}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()
