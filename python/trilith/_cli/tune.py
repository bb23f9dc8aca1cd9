"""Searches for faster schedules on the GPU at hand, and keeps them for later calls.

Every candidate is checked against the reference before it is timed. Ctrl-C ends the search and keeps what it has found.
"""

import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence

import torch

from trilith._cli.options import choose_cases, make_parser, positive
from trilith._runtime import tuned
from trilith._runtime.targeting import gpu_target
from trilith._runtime.tuned import TunedSchedule
from trilith._tools.catalogue import ENTRIES
from trilith._tools.text import duration
from trilith._tools.tune.search import Search, Tuning, merged
from trilith._tools.workers import spare_cores
from trilith.dialect.targets import ALL_TARGETS
from trilith.lowering.choices import Overrides

_USUAL_OPS = [
    name for _, name in sorted((each.tuning_turn, name) for name, each in ENTRIES.items() if each.tuning_turn)
]
_BAR_WIDTH, _SECONDS_BETWEEN_LINES = 30, 10


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("tune", __doc__, ENTRIES.values())
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help=f"default: {' '.join(_USUAL_OPS)}")
    add("--target", choices=ALL_TARGETS, help="default: the GPU's own")
    add("--seconds", type=positive(float), default=600, help="for the search; default: %(default)s")
    add("--jobs", type=positive(int), default=spare_cores(), help="processes that compile; default: %(default)s")
    add("--timeout", type=positive(float), default=180, metavar="SECONDS", help="for one step; default: %(default)s")
    add("--verbose", action="store_true", help="list every candidate")
    options = parser.parse_args(argv)
    try:
        device, card, target, multiprocessors = _gpu(options.target)
    except ValueError as error:
        parser.error(str(error))
    cases = choose_cases(parser, options, options.ops or _USUAL_OPS, target, device)
    path = tuned.path_of(card, target)
    try:
        earlier = _earlier(card, target)
        tuned.write(path, card, target, earlier)  # A file that cannot be written should not cost a whole search.
    except (tuned.NewerError, OSError) as error:
        parser.error(f"cannot write {error}")

    print(f"Tuning {target} on {card}, for at most {options.seconds:g} s", flush=True)
    with _Progress(options.seconds) as progress:
        search = Search(options.jobs, options.timeout, multiprocessors, earlier, progress=progress.show)
        tunings = search.run(cases, options.seconds)
    kept = merged(_earlier(card, target), tunings)
    tuned.write(path, card, target, kept)
    for tuning in tunings:
        print("", *_report(tuning, options.verbose), sep="\n")
    print(f"\n{path} holds {len(kept)} tuned schedule{'s' * (len(kept) != 1)}.")
    return 1 if any(tuning.failure for tuning in tunings) else 0


def _gpu(chosen: str | None) -> tuple[str, str, str, int]:
    if not torch.cuda.is_available():
        raise ValueError("tuning needs a GPU, and torch finds none")
    properties = torch.cuda.get_device_properties(index := torch.cuda.current_device())
    return "cuda", properties.name, gpu_target(index, chosen), properties.multi_processor_count


def _earlier(card: str, target: str) -> list[TunedSchedule]:
    try:
        return tuned.read(tuned.path_of(card, target), card, target)
    except tuned.NewerError:
        raise
    except tuned.UnusableError as error:
        print(f"Replacing {error}", file=sys.stderr)
        return []


def _report(tuning: Tuning, verbose: bool) -> list[str]:
    if tuning.failure:
        return [str(tuning.case), f"  FAILED with the usual schedules: {tuning.failure}"]
    if tuning.usual is None:
        return [str(tuning.case), "  not reached in the time"]
    usual, fates = tuning.usual.usual_seconds, Counter(attempt.fate for attempt in tuning.attempts)
    gain = f"{duration(usual * tuning.ratio)} tuned, {1 / tuning.ratio:.2f}x" if tuning.best else "nothing faster"
    tally = ", ".join(f"{count} {fate}" for fate, count in fates.most_common()) or "none"
    lines = [str(tuning.case), f"  {duration(usual)} as shipped; {gain}", f"  candidates: {tally}"]
    for overrides, fate, detail in tuning.attempts:
        if verbose or fate in ("wrong", "failed"):
            reason = detail.partition("\n")[0]
            lines.append(f"    {fate}: {_described(overrides)}{f' ({reason})' if reason else ''}")
    return lines + [f"  kept {_described({site: changes})}" for site, changes in tuning.best.items()]


def _described(overrides: Overrides) -> str:
    return "; ".join(
        " ".join([site.rpartition("/")[0], *(f"{path}={value}" for path, value in changes.items())])
        for site, changes in overrides.items()
    )


class _Progress:
    """A bar on a terminal, and a line now and then in a log. It fills as the candidates or the seconds run out."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._start, self._next_line, self._live = seconds, time.monotonic(), 0.0, sys.stderr.isatty()

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *error: object) -> None:
        print("\r\033[K" * self._live, end="", file=sys.stderr, flush=True)

    def show(self, done: int, known: int) -> None:
        spent = time.monotonic() - self._start
        filled = round(_BAR_WIDTH * min(max(spent / self._seconds, done / max(known, 1)), 1))
        text = f"[{'#' * filled:<{_BAR_WIDTH}}] {spent:.0f} s, {done} of {known} candidates"
        text += ", checking the best" * (spent > self._seconds)
        if self._live:
            print(f"\r{text[: shutil.get_terminal_size().columns - 1]}\033[K", end="", file=sys.stderr, flush=True)
        elif spent >= self._next_line:
            self._next_line += _SECONDS_BETWEEN_LINES
            print(text, file=sys.stderr, flush=True)
