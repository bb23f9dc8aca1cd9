"""Vector clocks: which of the other threads' events each thread is ordered after.

Every event takes the next tick of one counter. A thread knows, for each agent, the time up to which that agent's
events happen before its own next one, and learns more only by synchronizing. So a verdict does not depend on the
order in which the emulator happens to run the threads.

The agents are the threads, then the warps (a warp's time is the least of its lanes'), in three planes:

    0   ordinary accesses
    1   ordinary accesses that a proxy fence has followed
    2   wgmma reads that a wait has completed

After them come three agents that nobody ever learns of, and one for each mbarrier, which stands for its TMA copies.
"""

import numpy as np

from trilith._emulator.hazards import Site
from trilith._emulator.thread_sets import ThreadSet
from trilith._emulator.values import Array

FENCED_PLANE, PRODUCT_PLANE = 1, 2
START = 1  # a time that no thread knows of at first
_PLANES = 3


class Clocks:
    def __init__(self, threads: int, lanes: int, mbarriers: int) -> None:
        self.threads, self.lanes, self.warps = threads, lanes, threads // lanes
        self.span = threads + self.warps
        self.nobody, self.copying, self.reserved, self.first_mbarrier = (_PLANES * self.span + n for n in range(4))
        self.agents = self.first_mbarrier + mbarriers
        self.now = START
        self.sites = [Site("", "", 0)] * (START + 1)  # of each tick
        # A warp's lanes share a row. A lane that waits without the others has its own, until the warp meets again.
        self.known = np.zeros((self.warps + threads, self.agents), np.int32)
        self.row = np.arange(threads) // lanes
        self.own = np.zeros((_PLANES, threads), np.int32)  # how far each thread has come in the later planes
        self.met = np.zeros(self.warps, np.int32)  # when each warp's lanes last synchronized
        self._apart = False
        self._common: dict[ThreadSet, Array] = {}

    def tick(self, site: Site) -> int:
        self.sites.append(site)
        self.now += 1
        return self.now

    def blank(self) -> Array:
        return np.zeros(self.agents, np.int32)

    def _rows(self, thread_set: ThreadSet) -> Array:
        return np.unique(self.row[thread_set.threads]) if self._apart else thread_set.warps

    def _planes(self, clocks: Array) -> Array:
        return clocks[..., : self.nobody].reshape(*clocks.shape[:-1], _PLANES, self.span)

    def common(self, thread_set: ThreadSet) -> Array:
        """What every one of the threads knows."""
        if thread_set not in self._common:
            self._common[thread_set] = self.known[self._rows(thread_set)].min(axis=0)
        return self._common[thread_set]

    def release(self, thread_set: ThreadSet) -> Array:
        """Everything that the threads have done or know of."""
        clock: Array = self.known[self._rows(thread_set)].max(axis=0)
        planes = self._planes(clock)
        planes[:, thread_set.threads] = self.own[:, thread_set.threads]
        planes[0, thread_set.threads] = self.now
        return self.sum_up(clock)

    def sum_up(self, clock: Array) -> Array:
        """Brings the warps' times up to date with their lanes', in place."""
        planes = self._planes(clock)
        planes[:, self.threads :] = planes[:, : self.threads].reshape(_PLANES, self.warps, self.lanes).min(axis=2)
        return clock

    def acquire(self, thread_set: ThreadSet, clock: Array) -> None:
        self._common.clear()
        if thread_set.whole_warps:
            rows = np.union1d(thread_set.warps, self._rows(thread_set)) if self._apart else thread_set.warps
        else:
            rows = self.warps + thread_set.threads
            self.known[rows] = self.known[self.row[thread_set.threads]]
            self.row[thread_set.threads], self._apart = rows, True
        self.known[rows] = np.maximum(self.known[rows], clock)

    def meet(self, thread_set: ThreadSet) -> None:
        """The lanes of each warp learn all that any of them has done or knows."""
        self._common.clear()
        if self._apart:
            alone = thread_set.threads[self.row[thread_set.threads] >= self.warps]
            for thread in alone:
                shared = self.known[thread // self.lanes]
                np.maximum(shared, self.known[self.row[thread]], out=shared)
            self.row[thread_set.threads] = thread_set.warp_of
            self._apart = bool(self.row.max() >= self.warps)
        self.own[0, thread_set.threads] = self.met[thread_set.warps] = self.now
        own, planes = self.own[:, thread_set.threads].T, self._planes(self.known[: self.warps])
        planes[thread_set.warp_of, :, thread_set.threads] = own
        planes[thread_set.warps, :, self.threads + thread_set.warps] = own.reshape(-1, self.lanes, _PLANES).min(axis=1)

    def through_proxy(self, clock: Array) -> Array:
        """What `clock` is worth to wgmma and TMA, for which an ordinary access counts only once it is fenced."""
        clock = clock.copy()
        planes = self._planes(clock)
        planes[0] = planes[FENCED_PLANE]
        return clock

    def name(self, agent: int) -> str:
        if agent >= self.first_mbarrier:
            return "TMA"
        index = agent % self.span
        return f"thread {index}" if index < self.threads else f"warp {index - self.threads}"
