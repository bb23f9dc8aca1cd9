"""Times each kernel of some ops, and sets the estimate of `trilith explain` beside it."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from bench.timers import seconds_by_kernel
from trilith._cli.options import choose_cases, make_parser, runnable_target
from trilith._tools.capture import build
from trilith._tools.catalogue import ENTRIES, Case
from trilith._tools.explain.chips import Chip, chip_for
from trilith._tools.explain.estimate import estimate
from trilith._tools.text import duration, table
from trilith._tools.workers import Outcome, Pool, spare_cores

Comparisons = Mapping[str, Any]  # by op, as in estimates.json

_USUAL_OPS = ("markov", "draft", "kda-decode", "nsa-decode", "kda-intra", "kda", "nsa", "kda-training", "nsa-training")
_SECONDS_TO_COMPILE = 300
_SHORT = 20e-6  # Launching takes much of such a kernel's time.


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("", __doc__, ENTRIES.values())
    parser.prog = "python -m bench.estimates"
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"default: {' '.join(_USUAL_OPS)}")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="FOLDER", help="default: %(default)s")
    options = parser.parse_args(argv)
    if not (target := runnable_target()):
        parser.error("the measurements need a GPU that trilith supports, and torch finds none")
    cases = choose_cases(parser, options, options.ops or _USUAL_OPS, target, "cuda")
    chip = chip_for(target, card := torch.cuda.get_device_name())
    options.out.mkdir(parents=True, exist_ok=True)
    found: dict[str, Any] = {}
    with Pool(spare_cores()) as pool:
        outcomes = pool.map([partial(_compile_and_estimate, case, chip) for case in cases], _SECONDS_TO_COMPILE)
        for case, outcome in zip(cases, outcomes, strict=True):
            if kernels := _measure(case, outcome):
                found[case.entry.name] = {"sizes": case.sizes, "card": card, "chip": chip.name, "kernels": kernels}
                document = {"machine": {"card": card}, "estimates": found}
                (options.out / "estimates.json").write_text(json.dumps(document, indent=2) + "\n")
    if found:
        print(_by_kernel(found), summary(found), sep="\n\n")
    return 0 if len(found) == len(cases) else 1


def _compile_and_estimate(case: Case, chip: Chip) -> dict[str, float]:
    build(case)
    seconds: dict[str, float] = defaultdict(float)
    for _, _, estimates in estimate(case, chip):
        for each in estimates:
            seconds[each.first.kernel] += each.seconds
    return dict(seconds)


def _measure(case: Case, estimated: Outcome) -> dict[str, dict[str, float]] | None:
    """None after a failure. Kernels of torch's own, such as a gradient's cast, are left out."""
    failure = estimated.failure
    if not failure:
        try:
            measured = seconds_by_kernel(case.problem().run)
            return {name: {"estimate": each, "measured": measured[name]} for name, each in estimated.value.items()}
        except (KeyError, RuntimeError) as error:
            failure = f"{type(error).__name__}: {error}"
    print(f"{case} failed: {failure}", file=sys.stderr)
    return None


def _ratio(times: Mapping[str, float]) -> float:
    return times["measured"] / times["estimate"]


def _cells(times: Mapping[str, float]) -> tuple[str, ...]:
    return duration(times["estimate"]), duration(times["measured"]), f"{_ratio(times):.2f}x"


def _kernels(found: Comparisons) -> Iterator[tuple[str, str, Mapping[str, float]]]:
    return ((op, kernel, times) for op, each in found.items() for kernel, times in each["kernels"].items())


def _by_kernel(found: Comparisons) -> str:
    rows = [(op, kernel, *_cells(times)) for op, kernel, times in _kernels(found)]
    return table(("op", "kernel", "estimate", "measured", "over the estimate"), rows)


def summary(found: Comparisons) -> str:
    """A row for each op, and the error over them all."""
    rows, ratios = [], []
    for op, each in found.items():
        kernels = each["kernels"]
        total = {key: sum(times[key] for times in kernels.values()) for key in ("estimate", "measured")}
        _, furthest = max((times["measured"] - times["estimate"], name) for name, times in kernels.items())
        rows.append((f"`{op}`", *_cells(total), f"`{furthest}`"))
        ratios.append(_ratio(total))
    first = next(iter(found.values()))
    lines = [
        table(("op", "estimate", "measured", "over the estimate", "kernel that adds most"), rows),
        f"\nMeasured on one {first['card']}, and estimated for the {first['chip']}.",
        f"The ops take {_spread(ratios)}.",
    ]
    if long := [_ratio(times) for _, _, times in _kernels(found) if times["measured"] >= _SHORT]:
        lines.append(f"Single kernels of {duration(_SHORT)} or more take {_spread(long)}.")
    return "\n".join(lines)


def _spread(ratios: Sequence[float]) -> str:
    mean = geometric_mean(ratios)
    return f"{min(ratios):.1f} to {max(ratios):.1f} times the estimate, with a geometric mean of {mean:.1f}"


if __name__ == "__main__":
    sys.exit(main())
