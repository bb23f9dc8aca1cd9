"""What the workers do with a case and its overrides."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor

from trilith._runtime.overrides import overriding
from trilith._runtime.sites import read_sites
from trilith._runtime.tuned import TunedSchedule
from trilith._tools.capture import build, calls_of, programs_of
from trilith._tools.catalogue import Case, Errors
from trilith._tools.catalogue.problem import Error, worst
from trilith._tools.kernels import launches_of
from trilith._tools.tune.candidates import tunable_part
from trilith._torch.accuracy import relative_error
from trilith.lowering.choices import Overrides, Settings

Timer: TypeAlias = Callable[[Callable[[], object]], float]

_ROUNDS = 3
_FLIPPED = 0.01  # the share of tokens or blocks that two right kernels may choose differently, at near-ties


class Verdict(NamedTuple):
    fault: str | None  # how the results are wrong
    ratio: float = 1.0  # of the time to the usual one, in the least favourable round
    usual_seconds: float = 0.0
    trial_seconds: float = 0.0


def survey(case: Case, multiprocessors: int) -> tuple[str, dict[str, Settings], list[tuple[str, str]]]:
    """The digest of the usual code, the fields that may be tuned at each site, and its kernels' digests."""
    sites: dict[str, Settings] = {}
    with overriding({}):
        for call in calls_of(case):
            for launch in launches_of(call, call.compile(case.target), multiprocessors):
                if launch.choice:
                    sites[launch.choice.site] = tunable_part(launch.choice.settings, launch.warps)
        return build(case), sites, _kernels(case, {})


def tuned_schedules(case: Case, overrides: Overrides) -> list[TunedSchedule]:
    pairs = dict.fromkeys(zip(_kernels(case, {}), _kernels(case, overrides), strict=True))
    return [TunedSchedule(site, overrides[site], old, new) for (site, old), (_, new) in pairs if site in overrides]


def _kernels(case: Case, overrides: Overrides) -> list[tuple[str, str]]:
    """A site that is in several programs may have other kernels in each."""
    with overriding(overrides):
        return [(site, digest) for each in programs_of(case) for site, (digest, _) in sorted(read_sites(each).items())]


def compile_candidate(case: Case, overrides: Overrides) -> str:
    with overriding(overrides):
        return build(case)


def judge_and_time(case: Case, overrides: Overrides, seed: int, timer: Timer) -> Verdict:
    """A short case is compared with the reference, and the whole one with the usual schedules.

    Each trial needs a seed of its own, and the candidate runs first. Otherwise a result that it failed to write might
    lie in memory that still holds the right one.
    """
    start = time.monotonic()
    with overriding(overrides):
        errors = case.shortened().errors(2 * seed)
    if fault := _fault(errors, "the reference"):
        return Verdict(fault)
    with case.running():
        with overriding(overrides):
            found = case.problem(2 * seed + 1).run()
        problem = case.problem(2 * seed + 1)
        with overriding({}):
            differences = {name: _difference(found[name], each, errors[name]) for name, each in problem.run().items()}
        if fault := _fault(differences, "the usual schedule"):
            return Verdict(fault)

        def seconds(chosen: Overrides) -> float:
            with overriding(chosen):
                return timer(problem.run)

        # The two take turns, since a GPU's clock drifts as it warms.
        rounds = [(seconds({}), seconds(overrides)) for _ in range(_ROUNDS if overrides else 1)]
    ratio = max(new / usual for usual, new in rounds)
    return Verdict(None, ratio, min(usual for usual, _ in rounds), time.monotonic() - start)


def _difference(found: Tensor, usual: Tensor, judged: Error) -> Error:
    if found.is_floating_point():
        return Error(relative_error(found, usual), 2 * judged.tolerance)
    return Error(float((found != usual).float().mean()), _FLIPPED)


def _fault(errors: Errors, standard: str) -> str | None:
    name, error = worst(errors)
    return None if error.passes else f"{name} is {error.found:.1e} from {standard}, and may be {error.tolerance:g}"
