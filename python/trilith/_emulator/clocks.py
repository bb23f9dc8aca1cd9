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

from functools import lru_cache

import numpy as np

from trilith._emulator.hazards import Site
from trilith._emulator.thread_sets import ThreadSet, thread_set_of
from trilith._emulator.values import Array

FENCED_PLANE, PRODUCT_PLANE = 1, 2
START = 1  # a time that no thread knows of at first
_PLANES = 3


class Clocks:
    def __init__(self, threads: int, lanes: int, mbarriers: int, workgroups: int) -> None:
        self.threads, self.lanes, self.warps, self._workgroups = threads, lanes, threads // lanes, workgroups
        self.everyone = thread_set_of(np.arange(threads), lanes)
        self.span = threads + self.warps
        self.nobody, self.copying, self.reserved, self.first_mbarrier = (_PLANES * self.span + n for n in range(4))
        self.agents = self.first_mbarrier + mbarriers
        self.now = START
        self.sites = [Site("", "", 0)] * (START + 1)  # of each tick
        # A warp's lanes share a row. A lane that waits without the others has its own, until the warp meets again.
        self.known = np.zeros((self.warps, self.agents), np.int32)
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
        """What every one of the threads knows. A thread meets no agent of another workgroup, and has no say on it."""
        if (clock := self._common.get(thread_set)) is None:
            rows = self._rows(thread_set)
            known = self.known.take(rows, axis=0)
            if self._workgroups > 1:
                warps = np.where(rows < self.warps, rows, (rows - self.warps) // self.lanes) if self._apart else rows
                known |= _strangers(self.warps, self.lanes, self._workgroups, self.agents).take(warps, axis=0)
            clock = self._common[thread_set] = known.min(axis=0)
        return clock

    def horizon(self, clock: Array, plane: int = 0) -> int:
        """The time up to which `clock` knows of all events in a plane."""
        times: list[int] = clock[plane * self.span + self.threads : (plane + 1) * self.span].tolist()
        return min(times)

    def release(self, thread_set: ThreadSet) -> Array:
        """Everything that the threads have done or know of."""
        clock: Array = self.known.take(self._rows(thread_set), axis=0).max(axis=0)
        planes = self._planes(clock)
        planes[:, thread_set.index] = self.own[:, thread_set.index]
        planes[0, thread_set.index] = self.now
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
            if len(self.known) == self.warps:
                self.known = np.concatenate([self.known, np.zeros((self.threads, self.agents), np.int32)])
            self.known[rows] = self.known[self.row[thread_set.threads]]
            self.row[thread_set.threads], self._apart = rows, True
        self.known[rows] = np.maximum(self.known.take(rows, axis=0), clock)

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
        self.met = self.met.copy()  # A read that is yet to be logged keeps the one before.
        self.own[0, thread_set.index] = self.met[thread_set.warps] = self.now
        own, known = self.own[:, thread_set.index], self.known.ravel()
        of_lanes, of_warps = _own_entries(thread_set, self.threads, self.agents)
        known[of_lanes], known[of_warps] = own, own.reshape(_PLANES, -1, self.lanes).min(axis=2)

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


@lru_cache(maxsize=1024)
def _own_entries(thread_set: ThreadSet, threads: int, agents: int) -> tuple[Array, Array]:
    """By plane, where in `known` each warp has the times of its own lanes, and its own time."""
    planes = np.arange(_PLANES)[:, None] * (threads + threads // thread_set.lanes)
    return planes + thread_set.warp_of * agents + thread_set.threads, planes + thread_set.warps * (agents + 1) + threads


@lru_cache(maxsize=64)
def _strangers(warps: int, lanes: int, workgroups: int, agents: int) -> Array:
    """For each warp, a clock with the end of time at the agents of other workgroups, and zeros elsewhere."""
    homes = np.arange(warps) // (warps // workgroups)
    of_agents = np.tile(np.concatenate([homes.repeat(lanes), homes]), _PLANES)
    clocks = np.zeros((warps, agents), np.int32)
    clocks[:, : len(of_agents)] = (homes[:, None] != of_agents) * np.iinfo(np.int32).max
    return clocks
