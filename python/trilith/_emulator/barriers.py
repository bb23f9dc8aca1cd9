"""The state of named barriers and of mbarriers."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from trilith._emulator.clocks import Clocks
from trilith._emulator.hazards import HazardError, Site
from trilith._emulator.thread_sets import ThreadSet
from trilith._emulator.values import Array

MBARRIER_BYTES = 8

_Key: TypeAlias = tuple[int, int]  # a workgroup's place in its batch, and a barrier's id


@dataclass
class Meeting:
    """One use of a named barrier."""

    expected: int
    clock: Array
    arrived: int = 0
    thread_sets: list[ThreadSet] = field(default_factory=list)
    over: bool = False


class Barriers:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._meetings: dict[_Key, Meeting] = {}
        self._previous: dict[_Key, tuple[int, int]] = {}  # a thread that was at each barrier's last use, and when
        self._exited = np.zeros(clocks.threads, bool)

    def arrive(self, thread_set: ThreadSet, key: _Key, expected: int, site: Site) -> Meeting:
        clocks, (_, number) = self._clocks, key
        clocks.tick(site)
        clocks.meet(thread_set)
        witness, time = self._previous.get(key, (0, 0))
        if clocks.common(thread_set)[witness] < time:
            other = f"its use by {clocks.sites[time]}"
            raise HazardError("barrier", f"uses barrier {number} in {thread_set} without being ordered after {other}")
        meeting = self._meetings.setdefault(key, Meeting(expected, clocks.blank()))
        meeting.arrived += thread_set.size
        if expected != meeting.expected or meeting.arrived > expected:
            found = f"{meeting.arrived} arrive, some of which expect {meeting.expected}"
            raise HazardError("barrier", f"expects {expected} threads at barrier {number}, but {found}")
        meeting.thread_sets.append(thread_set)
        np.maximum(meeting.clock, clocks.release(thread_set), out=meeting.clock)
        self._end_if_complete(key)
        return meeting

    def exit(self, thread_set: ThreadSet, site: Site) -> None:
        """A barrier of the whole workgroup does not wait for threads that have exited."""
        self._clocks.tick(site)
        self._exited[thread_set.threads] = True
        for key in list(self._meetings):
            self._end_if_complete(key)

    def _end_if_complete(self, key: _Key) -> None:
        clocks, meeting = self._clocks, self._meetings[key]
        excused = self._exited.sum() if meeting.expected == clocks.threads else 0
        if meeting.arrived + excused == meeting.expected:
            for thread_set in meeting.thread_sets:
                clocks.acquire(thread_set, meeting.clock)
            witness = meeting.thread_sets[0].threads[0]
            self._previous[key] = witness, meeting.clock[witness]
            meeting.over = True
            del self._meetings[key]


class Mbarrier:
    """A wait names a phase only by its parity, so it must be ordered between the phases on either side."""

    def __init__(self, clocks: Clocks, agent: int, count: int, creator: int, created: int) -> None:
        self._clocks, self.agent, self._count = clocks, agent, count
        self.creator, self._created = creator, created
        self.fenced = 0  # when its creator showed it to TMA
        self.phase, self.arrivals_due, self.bytes_due = 0, count, 0
        self._gathering, self._completed = clocks.blank(), clocks.blank()
        self._ended = (0, 0)  # the times at which the phase before last, and the last, ended
        self._waited = np.zeros(clocks.warps, np.int32)  # when each warp waited for the last phase
        self.unwaited_copy = 0  # the time of the latest copy, until somebody has waited for it

    def _require_created(self, thread_set: ThreadSet) -> None:
        clocks = self._clocks
        known = clocks.known[clocks.row[thread_set.threads], self.creator]
        if (early := (known < self._created) & (thread_set.threads != self.creator)).any():
            where = f"in thread {thread_set.threads[early.argmax()]}"
            raise HazardError("race", f"is not ordered {where} after the {clocks.sites[self._created]}")

    def _knows_end(self, thread_set: ThreadSet, time: int) -> bool:
        clocks = self._clocks
        return bool(clocks.known[clocks.row[thread_set.threads], self.agent].min() >= time)

    def arrive(self, thread_set: ThreadSet, expected_bytes: int, site: Site) -> None:
        self._require_created(thread_set)
        self._clocks.tick(site)
        if thread_set.size > self.arrivals_due:
            raise HazardError(
                "barrier", f"arrives in {thread_set} at an mbarrier that waits for {self.arrivals_due} more"
            )
        if self._count > 1 and not self._knows_end(thread_set, self._ended[1]):
            raise HazardError(
                "barrier", f"in {thread_set} may be counted in phase {self.phase - 1} and not {self.phase}"
            )
        np.maximum(self._gathering, self._clocks.release(thread_set), out=self._gathering)
        self.arrivals_due -= thread_set.size
        self.bytes_due += thread_set.size * expected_bytes
        self._end_if_complete()

    def start_copy(self, thread_set: ThreadSet, clock: Array) -> None:
        self._require_created(thread_set)
        if not 0 < self.fenced <= clock[self.creator]:
            created = self._clocks.sites[self._created]
            raise HazardError("missing-fence", f"is not ordered after an mbarrier_init_fence for the {created}")

    def finish_copy(self, size: int, now: int) -> None:
        self.unwaited_copy = now
        self.bytes_due -= size
        self._end_if_complete()

    def _end_if_complete(self) -> None:
        if self.arrivals_due or self.bytes_due:
            return
        clocks, clock = self._clocks, self._gathering
        # A warp leaves a wait together, so word from any one of its lanes is enough.
        heard = clock[: clocks.threads].reshape(clocks.warps, -1).max(axis=1)
        if (late := heard < self._waited).any():
            warp = int(late.argmax())
            wait = f"{clocks.sites[self._waited[warp]]} in warp {warp}"
            raise HazardError("barrier", f"may end phase {self.phase} before {wait} has seen the end of the last")
        clock[self.agent] = clocks.now
        self._completed, self._gathering = clocks.sum_up(clock), clocks.blank()
        self._ended = self._ended[1], clocks.now
        self._waited[:] = 0
        self.phase, self.arrivals_due = self.phase + 1, self._count

    def try_wait(self, thread_set: ThreadSet, parity: int, site: Site) -> bool:
        if self.phase % 2 == parity:
            return False
        self._require_created(thread_set)
        if not self._knows_end(thread_set, self._ended[0]):
            raise HazardError("barrier", f"in {thread_set} may return before phase {self.phase - 2} has ended")
        self._waited[thread_set.warps] = self._clocks.tick(site)
        self._clocks.acquire(thread_set, self._completed)
        if self.unwaited_copy <= self._ended[1]:
            self.unwaited_copy = 0
        return True


class Mbarriers:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._at: dict[int, Mbarrier] = {}

    def create(self, address: int, count: int, thread: int) -> None:
        clocks = self._clocks
        if address in self._at:
            raise HazardError("barrier", f"initialises the mbarrier at shared offset {address} a second time")
        agent = clocks.first_mbarrier + len(self._at)
        if agent == clocks.agents:
            raise NotImplementedError(f"the emulator holds at most {len(self._at)} mbarriers")
        self._at[address] = Mbarrier(clocks, agent, count, thread, clocks.now)

    def fence(self, thread_set: ThreadSet, site: Site) -> None:
        now = self._clocks.tick(site)
        for mbarrier in self._at.values():
            if not mbarrier.fenced and mbarrier.creator in thread_set.threads:
                mbarrier.fenced = now

    def __getitem__(self, address: int) -> Mbarrier:
        if address not in self._at:
            raise HazardError("unwritten", f"finds no initialised mbarrier at shared offset {address}")
        return self._at[address]

    def unfinished(self) -> Site | None:
        copies = (mbarrier.unwaited_copy for mbarrier in self._at.values())
        return next((self._clocks.sites[time] for time in copies if time), None)
