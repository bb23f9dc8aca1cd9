"""Sets of threads."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from trilith._emulator.hazards import HazardError
from trilith._emulator.values import Array, agreed, some

GROUP_WARPS = 4  # in a warpgroup


@dataclass(frozen=True, eq=False)
class ThreadSet:
    """Some of a workgroup's threads, in order. Build one with `thread_set_of`, which makes it a cheap cache key."""

    threads: Array
    index: Array | slice  # picks them out of an array, without a copy if they are consecutive
    lanes: int
    size: int
    warp_of: Array  # for each thread
    warps: Array  # those with a thread here
    whole_warps: bool
    whole_warpgroups: bool

    def part(self, selection: Array | slice) -> "ThreadSet":
        return thread_set_of(self.threads[selection], self.lanes)

    def filled(self) -> "ThreadSet":
        """With the other lanes of its warps."""
        if self.whole_warps:
            return self
        return thread_set_of(np.add.outer(self.warps * self.lanes, np.arange(self.lanes)).ravel(), self.lanes)

    def require_whole_warps(self) -> None:
        if not self.whole_warps:
            raise HazardError("divergence", f"needs whole warps, and is reached by {self}")

    def require_uniform(self, value: Array, what: str) -> None:
        """Within each warp."""
        if agreed(value) is None:
            differs = (value[1:] != value[:-1]) & (self.warp_of[1:] == self.warp_of[:-1])
            if some(differs):
                at = differs.argmax()
                found = f"{value[at]} in thread {self.threads[at]} and {value[at + 1]} in thread {self.threads[at + 1]}"
                raise HazardError("divergence", f"needs the same {what} in a whole warp, found {found}")

    def __str__(self) -> str:
        runs = np.split(self.threads, np.flatnonzero(np.diff(self.threads) > 1) + 1)
        spans = ", ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
        return f"thread {spans}" if self.size == 1 else f"threads {spans}"


def thread_set_of(threads: Array, lanes: int) -> ThreadSet:
    return _thread_set(threads.astype(np.intp, copy=False).tobytes(), lanes)


@lru_cache(maxsize=4096)
def _thread_set(packed: bytes, lanes: int) -> ThreadSet:
    threads = np.frombuffer(packed, np.intp)
    warps = np.unique(threads // lanes)
    whole_warpgroups = len(threads) == len(np.unique(warps // GROUP_WARPS)) * GROUP_WARPS * lanes
    size, whole_warps = len(threads), len(threads) == len(warps) * lanes
    index = slice(threads[0], threads[-1] + 1) if size and threads[-1] - threads[0] < size else threads
    return ThreadSet(threads, index, lanes, size, threads // lanes, warps, whole_warps, whole_warpgroups)
