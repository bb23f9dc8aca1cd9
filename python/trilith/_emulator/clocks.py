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
from trilith._emulator.teams import Team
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
        self._common: dict[Team, Array] = {}

    def tick(self, site: Site) -> int:
        self.sites.append(site)
        self.now += 1
        return self.now

    def blank(self) -> Array:
        return np.zeros(self.agents, np.int32)

    def _rows(self, team: Team) -> Array:
        return np.unique(self.row[team.threads]) if self._apart else team.warps

    def _planes(self, clocks: Array) -> Array:
        return clocks[..., : self.nobody].reshape(*clocks.shape[:-1], _PLANES, self.span)

    def common(self, team: Team) -> Array:
        """What every one of the threads knows."""
        if team not in self._common:
            self._common[team] = self.known[self._rows(team)].min(axis=0)
        return self._common[team]

    def release(self, team: Team) -> Array:
        """Everything that the threads have done or know of."""
        clock: Array = self.known[self._rows(team)].max(axis=0)
        planes = self._planes(clock)
        planes[:, team.threads] = self.own[:, team.threads]
        planes[0, team.threads] = self.now
        return self.sum_up(clock)

    def sum_up(self, clock: Array) -> Array:
        """Brings the warps' times up to date with their lanes', in place."""
        planes = self._planes(clock)
        planes[:, self.threads :] = planes[:, : self.threads].reshape(_PLANES, self.warps, self.lanes).min(axis=2)
        return clock

    def acquire(self, team: Team, clock: Array) -> None:
        self._common.clear()
        if team.whole_warps:
            rows = np.union1d(team.warps, self._rows(team)) if self._apart else team.warps
        else:
            rows = self.warps + team.threads
            self.known[rows] = self.known[self.row[team.threads]]
            self.row[team.threads], self._apart = rows, True
        self.known[rows] = np.maximum(self.known[rows], clock)

    def meet(self, team: Team) -> None:
        """The lanes of each warp learn all that any of them has done or knows."""
        self._common.clear()
        if self._apart:
            alone = team.threads[self.row[team.threads] >= self.warps]
            for thread in alone:
                shared = self.known[thread // self.lanes]
                np.maximum(shared, self.known[self.row[thread]], out=shared)
            self.row[team.threads] = team.warp_of
            self._apart = bool(self.row.max() >= self.warps)
        self.own[0, team.threads] = self.met[team.warps] = self.now
        own, planes = self.own[:, team.threads].T, self._planes(self.known[: self.warps])
        planes[team.warp_of, :, team.threads] = own
        planes[team.warps, :, self.threads + team.warps] = own.reshape(-1, self.lanes, _PLANES).min(axis=1)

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
