"""Work that is in flight until a counted wait: copies into shared memory, and wgmma."""

from dataclasses import dataclass

import numpy as np

from trilith._emulator.clocks import PRODUCT_PLANE, Clocks
from trilith._emulator.footprints import Footprint, footprint
from trilith._emulator.hazards import Site
from trilith._emulator.shared import SharedMemory
from trilith._emulator.thread_sets import ThreadSet
from trilith._emulator.values import Array, every, some


@dataclass
class _Copy:
    footprint: Footprint
    groups: Array  # the number of the group that it belongs to, in each of its threads
    site: Site


class CopyQueue:
    def __init__(self, shared: SharedMemory, threads: int) -> None:
        self._shared = shared
        self._committed = np.zeros(threads, np.int64)
        self._copies: list[_Copy] = []

    def start(self, target: Footprint, data: Array, site: Site) -> None:
        self._shared.store(target, data, site, lands_later=True)
        self._copies.append(_Copy(target, self._committed[target.thread_set.threads], site))

    def commit(self, thread_set: ThreadSet) -> None:
        self._committed[thread_set.threads] += 1

    def wait(self, thread_set: ThreadSet, pending: int) -> None:
        finished = np.zeros_like(self._committed)
        finished[thread_set.threads] = self._committed[thread_set.threads] - pending
        copies, self._copies = self._copies, []
        for copy in copies:
            landed = copy.groups < finished[copy.footprint.thread_set.threads]
            if every(landed):
                self._shared.land(copy.footprint, copy.site)
            elif some(landed):
                self._shared.land(self._part(copy.footprint, landed), copy.site)
                self._copies.append(_Copy(self._part(copy.footprint, ~landed), copy.groups[~landed], copy.site))
            else:
                self._copies.append(copy)

    def _part(self, whole: Footprint, selection: Array) -> Footprint:
        addresses = whole.rows[selection] * whole.size % self._shared.geometry.pitch
        return footprint(self._shared.geometry, whole.thread_set.part(selection), addresses, whole.size, writes=True)

    def unfinished(self) -> Site | None:
        return self._copies[0].site if self._copies else None


class ProductQueue:
    """A warp's products complete in order, so each is known by the time at which it was issued."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._latest = np.zeros(clocks.warps, np.int32)
        self._groups: list[list[int]] = [[] for _ in range(clocks.warps)]  # the last product of each, in each warp
        self.fenced = np.zeros(clocks.warps, bool)  # whether a wgmma fence has come since the last commit
        self.widths: dict[int, int] = {}  # of each product's accumulator

    def start(self, thread_set: ThreadSet, width: int, site: Site) -> int:
        self._latest[thread_set.warps] = now = self._clocks.tick(site)
        self.widths[now] = width
        return now

    def commit(self, thread_set: ThreadSet) -> None:
        self.fenced[thread_set.warps] = False
        for warp in thread_set.warps:
            self._groups[warp].append(self._latest[warp])

    def wait(self, thread_set: ThreadSet, pending: int) -> Array:
        """Gives the time up to which each thread's products are complete."""
        completed = self._clocks.own[PRODUCT_PLANE]
        for warp in thread_set.warps:
            groups = self._groups[warp]
            if (count := len(groups) - pending) > 0:
                completed.reshape(-1, thread_set.lanes)[warp] = groups[count - 1]
                del groups[:count]
        times: Array = completed[thread_set.threads]
        return times

    def unfinished(self) -> Site | None:
        clocks = self._clocks
        running = self._latest[self._latest > clocks.own[PRODUCT_PLANE, :: clocks.lanes]]
        return clocks.sites[int(running[0])] if len(running) else None
