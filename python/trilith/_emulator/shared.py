"""Shared memory, and the record of accesses that finds its hazards.

Each granule remembers its latest write and each warp's latest read. An access is sound if its thread is ordered
after the write and, if it writes, after the reads too. Reads are logged only when a write comes, and not at all if a
barrier has by then ordered every thread after them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from trilith._emulator.clocks import FENCED_PLANE, PRODUCT_PLANE, START, Clocks
from trilith._emulator.footprints import Footprint, Geometry
from trilith._emulator.hazards import HazardError, Site
from trilith._emulator.thread_sets import ThreadSet
from trilith._emulator.values import Array, every, some

_MOST_UNLOGGED = 4096


@dataclass
class _Log:
    """For each granule and warp, the latest access of one kind. Many kernels never need the tables."""

    shape: tuple[int, int]
    plane: int = 0
    latest: int = 0

    @cached_property
    def times(self) -> Array:
        return np.zeros(self.shape, np.int32)

    @cached_property
    def agents(self) -> Array:
        return np.zeros(self.shape, np.int16)


@dataclass(slots=True)
class _Access:
    """An instruction that is being checked."""

    verb: str
    granules: Array
    clock: Array  # what all of its threads know
    footprint: Footprint | None = None  # of an ordinary access, whose threads may each know more
    unfenced: Array | None = None  # of wgmma or TMA: what it would know if it needed no proxy fence


class _Events(NamedTuple):
    """Earlier accesses, each to the granule of one entry of the access that is being checked."""

    entries: Array
    agents: Array
    times: Array


class SharedMemory:
    def __init__(self, geometry: Geometry, clocks: Clocks, has_tma: bool) -> None:
        self.geometry, self._clocks, self._has_tma = geometry, clocks, has_tma
        self.bytes = np.zeros(geometry.workgroups * geometry.pitch, np.uint8)
        granules = len(self.bytes) // geometry.granule
        self._writer = np.full(granules, clocks.nobody, np.int16)
        self._written = np.full(granules, START, np.int32)
        # Echoes are further stores of the value that the writer stored, not ordered with its own.
        shape = granules, clocks.warps
        self._reads, self._echoes, self._products = _Log(shape), _Log(shape), _Log(shape, PRODUCT_PLANE)
        self._unlogged: list[tuple[Footprint, int, Array]] = []  # reads, each with its time and `met` as it then was
        product_agents = PRODUCT_PLANE * clocks.span + clocks.threads + np.arange(clocks.warps)
        self._products.agents = np.broadcast_to(product_agents, shape)

    # Ordinary accesses

    def load(self, footprint: Footprint, site: Site) -> Array:
        """A row of bytes for each thread."""
        self._check_read(_Access("reads", footprint.granules, self._clocks.common(footprint.thread_set), footprint))
        self._unlogged.append((footprint, self._clocks.tick(site), self._clocks.met))
        if len(self._unlogged) > _MOST_UNLOGGED:
            self._log_reads()
        return self.bytes.reshape(-1, footprint.size).take(footprint.rows, axis=0)

    def store(self, footprint: Footprint, data: Array, site: Site, *, lands_later: bool = False) -> None:
        clocks, granules = self._clocks, footprint.granules
        rows = self.bytes.reshape(-1, footprint.size)
        access = _Access("writes", granules, clocks.common(footprint.thread_set), footprint)
        echoes = self._check_write(access, None if lands_later else data)
        rows[footprint.rows] = data
        if footprint.repeats and some(differs := (rows[footprint.rows] != data).any(axis=1)):
            offset = footprint.rows[differs.argmax()] * footprint.size
            raise HazardError("race", f"writes different values to shared offset {offset} from several threads")
        now, fresh = clocks.tick(site), slice(None) if echoes is None else ~echoes
        self._writer[granules[fresh]] = clocks.copying if lands_later else footprint.agents[fresh]
        self._written[granules[fresh]] = now
        if not lands_later and (footprint.repeats or echoes is not None):
            self._record(self._echoes, footprint, now, clocks.met)

    def land(self, footprint: Footprint, site: Site) -> None:
        """Ends a store that `lands_later`. From here on it counts as an ordinary one."""
        now = self._clocks.tick(site)
        self._writer[footprint.granules], self._written[footprint.granules] = footprint.agents, now
        if footprint.repeats:
            self._record(self._echoes, footprint, now, self._clocks.met)

    def reserve(self, footprint: Footprint, site: Site) -> None:
        """Gives memory over to mbarriers, which no other instruction may touch."""
        granules = footprint.granules
        if (self._writer[granules] != self._clocks.reserved).all():
            self._check_write(_Access("writes", granules, self._clocks.common(footprint.thread_set), footprint))
        self._writer[granules], self._written[granules] = self._clocks.reserved, self._clocks.tick(site)

    def _log_reads(self) -> None:
        """To TMA, a read is over only once a proxy fence has followed it."""
        clocks, reads, self._unlogged = self._clocks, self._unlogged, []
        horizon = clocks.horizon(clocks.common(clocks.everyone), FENCED_PLANE if self._has_tma else 0)
        for footprint, time, met in reads:
            if time > horizon:
                self._record(self._reads, footprint, time, met)

    def _record(self, log: _Log, footprint: Footprint, now: int, met: Array) -> None:
        clocks, warps, cells, sharers = self._clocks, footprint.warps, footprint.cells, footprint.sharers
        times, agents = log.times.ravel(), log.agents.ravel()
        # A lane may take another's place only if that one's access is known to it. If not, the warp stands for both.
        if not footprint.collective and some(recent := (before := times.take(cells)) > met.take(warps)):
            recent &= (agents.take(cells) != sharers) & (before >= self._written.take(footprint.granules))
            sharers = np.where(recent, clocks.threads + warps, sharers)
        times[cells], agents[cells], log.latest = now, sharers, now

    # Accesses through the asynchronous proxy

    def read_for_product(self, thread_set: ThreadSet, granules: Array, now: int) -> None:
        """Every warp of `thread_set` reads the granules from `now` until it has waited for the product."""
        clock = self._clocks.common(thread_set)
        self._check_read(_Access("reads", granules, self._clocks.through_proxy(clock), unfenced=clock))
        self._products.times[granules, thread_set.warps[0] : thread_set.warps[-1] + 1] = now
        self._products.latest = now

    def write_by_tma(self, clock: Array, granules: Array, mbarrier: int, now: int) -> None:
        self._check_write(_Access("writes", granules, self._clocks.through_proxy(clock), unfenced=clock))
        self._writer[granules], self._written[granules] = mbarrier, now

    # The rules

    def _misses(self, access: _Access, entries: Array, agents: Array, times: Array) -> Array:
        """Whether each of some entries of the access is not ordered after an event."""
        clocks, footprint = self._clocks, access.footprint
        if footprint is None:
            return np.less(access.clock[agents], times)
        threads = footprint.threads.take(entries)
        missed: Array = clocks.known.take(clocks.row.take(threads) * clocks.agents + agents) < times
        return missed if footprint.collective else missed & (agents != threads)

    def _missed_writes(self, access: _Access, times: Array) -> Array:
        """The entries of the access that are not ordered after their granule's writer, which wrote at `times`."""
        writers = self._writer.take(access.granules)
        (entries,) = (access.clock.take(writers) < times).nonzero()
        if not len(entries):
            return entries
        missed: Array = entries[self._misses(access, entries, writers.take(entries), times.take(entries))]
        return missed

    def _missed_in(self, log: _Log, access: _Access, since: Array) -> _Events | None:
        """The events in `log`, from `since` on, that the access is not ordered after."""
        clocks = self._clocks
        if not log.latest or log.latest <= clocks.horizon(access.clock, log.plane):
            return None
        first = clocks.threads + log.plane * clocks.span
        times = log.times.take(access.granules, axis=0)
        if not some(suspect := times > access.clock[first : first + clocks.warps]):
            return None
        entries, warps = (suspect & (times >= since[:, None])).nonzero()
        agents, times = log.agents[access.granules[entries], warps], times[entries, warps]
        missed = self._misses(access, entries, agents, times)
        return _Events(entries[missed], agents[missed], times[missed]) if some(missed) else None

    def _check_read(self, access: _Access) -> None:
        entries = self._missed_writes(access, self._written.take(access.granules))
        if len(entries) and self._echoes.latest:  # Any one of the stores of a value is enough to read it.
            granules = access.granules[entries]
            times = self._echoes.times[granules]
            rows, warps = (times >= self._written[granules, None]).nonzero()
            missed = self._misses(access, entries[rows], self._echoes.agents[granules[rows], warps], times[rows, warps])
            entries = np.delete(entries, rows[~missed])
        if len(entries):
            granule = access.granules[entries[0]]
            self._report(access, entries[0], "write", self._writer[granule], self._written[granule])

    def _check_write(self, access: _Access, data: Array | None = None) -> Array | None:
        """Gives which entries are echoes, if any are. Only an ordinary store, which passes its `data`, can be one."""
        if self._unlogged:
            self._log_reads()
        written = self._written.take(access.granules)
        entries, echoes = self._missed_writes(access, written * (written > START)), None
        writes = _Events(entries, self._writer[access.granules[entries]], written[entries]) if len(entries) else None
        for events in filter(None, (writes, self._missed_in(self._echoes, access, written))):
            harmless = (events.agents < self._clocks.span) & self._unchanged(access, data)[events.entries]
            if not every(harmless):
                entry, agent, time = (column[harmless.argmin()] for column in events)
                self._report(access, entry, "write", agent, time)
            echoes = np.zeros(len(written), bool) if echoes is None else echoes
            echoes[events.entries] = True
        # An echo cannot disturb those who read its own value, but it can those who read the one before.
        since = written if echoes is None else written * ~echoes
        for log in (self._reads, self._products):
            for entry, agent, time in zip(*self._missed_in(log, access, since) or (), strict=True):
                if echoes is None or not echoes[entry] or time < written[entry]:
                    self._report(access, entry, "read", agent, time)
        return echoes

    def _unchanged(self, access: _Access, data: Array | None) -> Array:
        if data is None:
            return np.zeros(len(access.granules), bool)
        granule = self.geometry.granule
        same: Array = (self.bytes.reshape(-1, granule)[access.granules] == data.reshape(-1, granule)).all(axis=1)
        return same

    def _report(self, access: _Access, entry: int, noun: str, agent: int, time: int) -> NoReturn:
        clocks, site = self._clocks, self._clocks.sites[time]
        what = f"{access.verb} shared offset {access.granules[entry] * self.geometry.granule}"
        if access.footprint is not None:
            what += f" in thread {access.footprint.threads[entry]}"
        if agent == clocks.nobody:
            raise HazardError("unwritten", f"{what}, which nothing has written")
        if agent == clocks.reserved:
            raise HazardError("barrier", f"{what}, which holds the mbarrier of {site}")
        if agent == clocks.copying or agent >= clocks.first_mbarrier:
            raise HazardError("in-flight", f"{what} without being ordered after a wait for the copy {site}")
        other = f"the {noun} of {clocks.name(agent)} by {site}"
        if access.unfenced is not None and access.unfenced[agent] >= time:
            raise HazardError("missing-fence", f"{what}, and no proxy fence orders it after {other}")
        raise HazardError("race", f"{what} without being ordered after {other}")
