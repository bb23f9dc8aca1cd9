"""Climbs from each site's usual schedule, one field at a time, until nothing nearby is faster or time runs out.

Many workers compile, and one runs the trials. Sites take turns, so a short search tries the likeliest steps of each.
"""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from trilith._runtime.tuned import TunedSchedule
from trilith._tools.catalogue import Case
from trilith._tools.timing import gpu_seconds
from trilith._tools.tune import candidates, trial
from trilith._tools.workers import Outcome, Pool, wait_for
from trilith.lowering.choices import Overrides, Settings

Fate: TypeAlias = Literal["faster", "no faster", "same code", "refused", "wrong", "failed"]
_Then: TypeAlias = Callable[[Outcome], None]

_GAIN = 0.99  # what a ratio of times must be below, to count as more than noise
_PATIENCE, _SECONDS_TO_START = 3, 15  # A candidate's trial may take three times the usual one's, in a new process.


class Attempt(NamedTuple):
    overrides: Overrides
    fate: Fate
    detail: str


@dataclass
class Site:
    name: str
    settings: Settings  # the usual ones
    kernels: set[str]  # their digests
    best: Settings = field(default_factory=dict)  # the changes to them
    ratio: float = 1.0
    seen: set[frozenset[object]] = field(default_factory=lambda: {frozenset()})


@dataclass
class Tuning:
    """What the search has learnt of one case."""

    case: Case
    sites: list[Site] = field(default_factory=list)
    usual: trial.Verdict | None = None
    failure: str | None = None  # of the usual schedules
    attempts: list[Attempt] = field(default_factory=list)
    digests: set[str] = field(default_factory=set)
    best: Overrides = field(default_factory=dict)  # once they have passed a last trial together
    schedules: list[TunedSchedule] = field(default_factory=list)  # the same, for the file
    ratio: float = 1.0


class _Task(NamedTuple):
    rank: int
    number: int
    tuning: Tuning
    call: Callable[[], object]
    then: _Then


@dataclass
class Search:
    jobs: int
    timeout: float
    multiprocessors: int
    earlier: Sequence[TunedSchedule] = ()  # which are tried first
    timer: trial.Timer = gpu_seconds
    neighbours: Callable[[Settings], Iterable[Settings]] = candidates.neighbours
    progress: Callable[[int, int], None] = lambda done, known: None  # counts candidates

    def __post_init__(self) -> None:
        self._compilations, self._trials = list[_Task](), list[_Task]()
        self._numbers, self._tunings, self._known = itertools.count(), list[Tuning](), 0

    def run(self, cases: Sequence[Case], seconds: float) -> list[Tuning]:
        """An interrupt ends the search as the time does. The best schedules' last trial comes after that."""
        deadline, self._tunings = time.monotonic() + seconds, [Tuning(case) for case in cases]
        for tuning in self._tunings:
            survey = partial(trial.survey, tuning.case, self.multiprocessors)
            self._queue(self._compilations, -1, tuning, survey, partial(self._surveyed, tuning))
        with Pool(1, cases[0].device) as gpu, Pool(self.jobs) as compilers:
            with suppress(KeyboardInterrupt):
                self._work(compilers, gpu, deadline)
            for pool, tasks in ((compilers, self._compilations), (gpu, self._trials)):
                pool.abandon()
                tasks.clear()
            for tuning in self._tunings:
                if best := {site.name: site.best for site in tuning.sites if site.best}:
                    tuning.digests.clear()
                    self._attempt(tuning, 0, best, partial(_confirm, tuning, best))
            self._work(compilers, gpu, math.inf)
        return self._tunings

    def _work(self, compilers: Pool, gpu: Pool, deadline: float) -> None:
        while time.monotonic() < deadline:
            for pool, tasks in ((compilers, self._compilations), (gpu, self._trials)):
                while tasks and pool.has_room:
                    task = heapq.heappop(tasks)
                    if not task.tuning.failure:
                        pool.submit(task, task.call, self._patience(task.tuning) if pool is gpu else self.timeout)
            self.progress(sum(len(tuning.attempts) for tuning in self._tunings), self._known)
            if not (compilers.pipes or gpu.pipes):
                return
            wait_for(compilers, gpu)
            for task, outcome in (*compilers.finished(), *gpu.finished()):
                task.then(outcome)

    def _patience(self, tuning: Tuning) -> float:
        usual = math.inf if tuning.usual is None else tuning.usual.trial_seconds
        return min(_PATIENCE * usual + _SECONDS_TO_START, self.timeout)

    def _queue(self, tasks: list[_Task], rank: int, tuning: Tuning, call: Callable[[], object], then: _Then) -> None:
        heapq.heappush(tasks, _Task(rank, next(self._numbers), tuning, call, then))

    def _queue_trial(self, tuning: Tuning, rank: int, overrides: Overrides, then: _Then) -> None:
        call = partial(trial.judge_and_time, tuning.case, overrides, next(self._numbers), self.timer)
        self._queue(self._trials, rank, tuning, call, then)

    def _surveyed(self, tuning: Tuning, outcome: Outcome) -> None:
        def measured(outcome: Outcome) -> None:
            tuning.failure, tuning.usual = outcome.failure or outcome.value.fault, outcome.value

        if outcome.failure:
            tuning.failure = outcome.failure
            return
        digest, settings, kernels = outcome.value
        sites = (Site(name, settings[name], {each for site, each in kernels if site == name}) for name in settings)
        taken = [(site.name, site.kernels) for other in self._tunings for site in other.sites]  # Two ops may share one.
        tuning.sites = [site for site in sites if (site.name, site.kernels) not in taken]
        tuning.digests.add(digest)
        self._queue_trial(tuning, 0, {}, measured)
        for site in tuning.sites:
            self._offer(tuning, site, [*starting_points(self.earlier, site), *self.neighbours(site.settings)])

    def _offer(self, tuning: Tuning, site: Site, steps: Iterable[Settings]) -> None:
        ranks = itertools.count()
        for step in steps:
            changes = {path: value for path, value in {**site.best, **step}.items() if value != site.settings.get(path)}
            if (key := frozenset(changes.items())) not in site.seen:
                site.seen.add(key)
                self._attempt(tuning, next(ranks), {site.name: changes}, partial(self._climb, tuning, site, changes))

    def _attempt(self, tuning: Tuning, rank: int, overrides: Overrides, keeps: Callable[[float], bool]) -> None:
        def note(fate: Fate, detail: str = "") -> None:
            tuning.attempts.append(Attempt(overrides, fate, detail))

        def compiled(outcome: Outcome) -> None:
            if outcome.failure:
                note("refused", outcome.failure)
            elif outcome.value in tuning.digests:
                note("same code")
            else:
                tuning.digests.add(outcome.value)
                self._queue_trial(tuning, rank, overrides, tried)

        def tried(outcome: Outcome) -> None:
            if outcome.failure:
                note("failed", outcome.failure)
            elif outcome.value.fault:
                note("wrong", outcome.value.fault)
            else:
                note("faster" if keeps(outcome.value.ratio) else "no faster", f"{outcome.value.ratio:.3f} of the time")

        self._known += 1
        call = partial(trial.compile_candidate, tuning.case, overrides)
        self._queue(self._compilations, rank, tuning, call, compiled)

    def _climb(self, tuning: Tuning, site: Site, changes: Settings, ratio: float) -> bool:
        if faster := ratio < _GAIN * site.ratio:
            site.best, site.ratio = changes, ratio
            self._offer(tuning, site, self.neighbours({**site.settings, **changes}))
        return faster


def _confirm(tuning: Tuning, best: Overrides, ratio: float) -> bool:
    if faster := ratio < _GAIN:
        tuning.best, tuning.schedules, tuning.ratio = best, trial.tuned_schedules(tuning.case, best), ratio
    return faster


def starting_points(earlier: Sequence[TunedSchedule], site: Site) -> list[Settings]:
    """The site's own earlier schedules, or else those of its op at other shapes, in the fields that it has."""
    op = site.name.split("/")[1:2]
    related = [each for each in earlier if each.site == site.name]
    related = related or [each for each in earlier if each.site.split("/")[1:2] == op]
    return [{path: value for path, value in each.changes.items() if path in site.settings} for each in related]


def merged(earlier: Sequence[TunedSchedule], tunings: Sequence[Tuning]) -> list[TunedSchedule]:
    """An earlier schedule stays unless it has been tried again in its kernels, or those have a new one."""

    def is_superseded(old: TunedSchedule, tuning: Tuning) -> bool:
        is_reached = any(site.name == old.site and old.usual in (None, *site.kernels) for site in tuning.sites)
        is_tried = any(attempt.overrides.get(old.site) == old.changes for attempt in tuning.attempts)
        return is_reached and (is_tried or old.site in tuning.best)

    kept = [old for old in earlier if not any(is_superseded(old, tuning) for tuning in tunings)]
    return kept + [each for tuning in tunings for each in tuning.schedules]
