"""Global memory in a kernel with flags, and the record of accesses that finds its hazards.

Each byte of a buffer that the kernel writes remembers its latest write and its latest read. An access must be ordered
after those of other workgroups, which only a flag can do: one that was raised after them, and waited for before it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trilith._emulator.clocks import Clocks
from trilith._emulator.hazards import HazardError, Site
from trilith._emulator.values import Array

_EVENT = np.dtype([("workgroup", np.int32), ("agent", np.int32), ("time", np.int32)])  # at time 0 there was none
_DISCARDED = -1  # in place of a writer


class _Raised(NamedTuple):
    workgroup: int
    clock: Array  # of the thread that raised it


@dataclass
class _Seen:
    """A flag that some threads have waited for."""

    raised: _Raised
    threads: Array
    time: int


class Record:
    """Of a whole launch. Arguments that are the same memory are the same array, and so share their entries."""

    def __init__(self, written: Iterable[Array]) -> None:
        self.events = {id(data): np.zeros((2, len(data)), _EVENT) for data in written}  # the reads, then the writes
        self.flags: dict[tuple[int, int], _Raised] = {}
        self.sites: dict[int, list[Site]] = {}  # of each workgroup's ticks


class Handovers:
    """One workgroup's part in the record."""

    def __init__(self, record: Record, workgroup: int, clocks: Clocks) -> None:
        self._record, self._workgroup, self._clocks = record, workgroup, clocks
        self._seen: list[_Seen] = []
        self._fenced = np.zeros(clocks.threads, np.int32)  # when each thread last ran a global proxy fence
        self._undoing: list[Callable[[], object]] = []
        record.sites[workgroup] = clocks.sites

    def raise_flag(self, data: Array, offset: int, clock: Array) -> None:
        self._record.flags[id(data), offset] = _Raised(self._workgroup, clock)

    def see_flag(self, data: Array, offset: int, threads: Array, site: Site) -> None:
        if raised := self._record.flags.get((id(data), offset)):
            self._seen.append(_Seen(raised, threads, self._clocks.tick(site)))

    def fence(self, threads: Array, site: Site) -> None:
        self._fenced[threads] = self._clocks.tick(site)

    def access(self, data: Array, places: Array, threads: Array, site: Site, verb: str, by: int | None = None) -> None:
        """Each thread `reads`, `writes` or `discards` a row of `places`. `by` is the mbarrier of a copy by TMA."""
        if (events := self._record.events.get(id(data))) is None:
            return
        threads, places, writes = threads.repeat(places.shape[1]), places.ravel(), verb != "reads"
        if not writes and (gone := events[1, places]["agent"] == _DISCARDED).any():
            earlier = events[1, places[gone.argmax()]]
            site = self._record.sites[earlier["workgroup"]][earlier["time"]]
            raise HazardError("unwritten", f"reads global offset {places[gone.argmax()]}, which {site} has discarded")
        for noun, earlier in list(zip(("read", "write"), events[:, places], strict=True))[not writes :]:
            missed = self._missed(earlier, threads, verb == "discards", by is not None)
            if missed.any():
                first = missed.argmax()
                unfenced = not self._missed(earlier[[first]], threads[[first]], verb == "discards", False)[0]
                workgroup, _, time = earlier[first]
                what = f"{verb} global offset {places[first]} in thread {threads[first]}"
                other = f"the {noun} of workgroup {workgroup} by {self._record.sites[workgroup][time]}"
                if unfenced:
                    raise HazardError("missing-fence", f"{what}, and no global proxy fence orders it after {other}")
                raise HazardError("race", f"{what} without being ordered after {other}")
        log, before = events[int(writes)], events[int(writes), places]
        self._undoing.append(lambda: log.put(places, before))
        log["workgroup"][places], log["time"][places] = self._workgroup, self._clocks.tick(site)
        log["agent"][places] = _DISCARDED if verb == "discards" else threads if by is None else by

    def undo(self) -> None:
        while self._undoing:
            self._undoing.pop()()

    def _missed(self, earlier: Array, threads: Array, minds_own: bool, by_tma: bool) -> Array:
        """Whether each event is not ordered before its thread's access. Those of this workgroup count if it minds."""
        clocks, (workgroups, agents, times) = self._clocks, (earlier[name] for name in _EVENT.names or ())
        is_own = workgroups == self._workgroup
        missed: Array = (times > 0) & ~is_own
        for seen in reversed(self._seen):
            if not missed.any():
                break
            covers = (workgroups == seen.raised.workgroup) & (seen.raised.clock[agents] >= times)
            if covers.any():
                knows = clocks.known[:, seen.threads].max(axis=1)[clocks.row[threads]] >= seen.time
                is_fenced = self._fenced[threads] > seen.time if by_tma else True
                missed &= ~(covers & (knows | np.isin(threads, seen.threads)) & is_fenced)
        if minds_own:
            missed |= is_own & (agents != threads) & (clocks.known[clocks.row[threads], agents] < times)
        return missed
