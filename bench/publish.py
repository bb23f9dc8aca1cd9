"""Puts the results of benchmark runs into the performance page, and draws its plots.

The page marks each place with `<!-- KIND: CASE CASE ... -->` and `<!-- end -->`. A case may be a glob. The kind is a
timer's name for a table of times, `memory` for one of peaks, or `plot FILE` for the times against the sequence length.
`share TIMER` gives that timer's part of the whole time.
With the kind `estimates` the names are those of ops, from `python -m bench.estimates`. A place none of whose cases were
run stays as it is, and the others are written afresh, with the name of the card.
"""

import argparse
import json
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from bench import estimates
from bench.case import TRILITH
from bench.report import libraries
from bench.timers import COLD_L2
from trilith._tools.text import duration, table

Cases = Mapping[str, Any]  # as in results.json, each with its run's machine
_Figure = Callable[[Any], float | None]  # of a contender's result
_Column = Callable[[Any], str]  # gives a case's cell

_PLACE = re.compile(r"(<!-- ([^:>\n]+): ([^>\n]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TOKENS = re.compile(r"(\d+) tokens")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.publish", description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", type=Path, help="results.json or estimates.json; the last one wins")
    parser.add_argument("--page", type=Path, default=Path("docs/performance.md"), help="default: %(default)s")
    options = parser.parse_args(argv)
    runs = [json.loads(path.read_text()) for path in options.results]
    if len(cards := {run["machine"].get("card", "an unknown card") for run in runs}) > 1:
        parser.error(f"found results from {' and '.join(sorted(cards))}, expected one card")
    measured = (
        (name, case | {"machine": run["machine"]}) for run in runs for name, case in run.get("cases", {}).items()
    )
    cases = {name: case for name, case in measured if case["contenders"].get(TRILITH)}
    ops = {name: op for run in runs for name, op in run.get("estimates", {}).items()}
    options.page.write_text(_PLACE.sub(partial(_fill, cases, ops, options.page.parent), options.page.read_text()))


def _fill(cases: Cases, ops: estimates.Comparisons, folder: Path, place: re.Match[str]) -> str:
    opening, kind, patterns, closing = place.groups()
    known = ops if kind == "estimates" else cases
    chosen = {name: each for pattern in patterns.split() for name, each in known.items() if fnmatchcase(name, pattern)}
    if not chosen:
        return place[0]
    if kind == "estimates":
        return f"{opening}{estimates.summary(chosen)}\n{closing}"
    if kind.startswith("plot "):
        _plot(chosen, folder / (file := kind.removeprefix("plot ")))
        body = f"![Time against sequence length]({file})"
    elif kind == "memory":
        body = _comparison(chosen, lambda result: result.get("peak_bytes"), lambda peak: f"{peak / 1e9:.2f} GB", {})
    elif kind.startswith("share "):
        body = _shares(chosen, kind.removeprefix("share "))
    else:
        body = _times(chosen, kind)
    return f"{opening}{body}{_caption(chosen)}\n{closing}"


def _seconds(timer: str, result: Mapping[str, Any]) -> float | None:
    median: float | None = result.get("seconds", {}).get(timer, {}).get("median")
    return median


def _results(cases: Cases) -> list[tuple[str, Any]]:
    return [pair for case in cases.values() for pair in case["contenders"].items()]


def _contenders(cases: Cases) -> list[str]:
    return list(dict.fromkeys(name for name, _ in _results(cases)))


def _caption(cases: Cases) -> str:
    """A page holds tables from many runs, so each says where its own figures come from."""
    machine = next(iter(cases.values()))["machine"]
    if "card" not in machine:
        return ""
    versions = [f"{name} {version}" for name, version in machine["versions"].items() if name in ("torch", "triton")]
    versions += libraries(result for _, result in _results(cases))
    return f"\n\nMeasured on one {machine['card']}, with {', '.join(versions)}."


def _comparison(cases: Cases, figure: _Figure, show: Callable[[float], str], more: Mapping[str, _Column]) -> str:
    """A row for each case. Beside a peer's figure stands its ratio to trilith's."""

    def cell(results: Mapping[str, Any], name: str) -> str:
        if (result := results.get(name)) is None:
            return ""
        if (found := figure(result)) is None:
            return "failed" if "failure" in result else "not run"
        if not result["correct"]:
            return f"{show(found)}, wrong"
        return show(found) + ("" if name == TRILITH else _ratio(found, figure, results))

    names = _contenders(cases)
    rows = [
        [f"`{title}`", *(cell(case["contenders"], name) for name in names), *(column(case) for column in more.values())]
        for title, case in cases.items()
    ]
    return table(["case", *names, *more], rows)


def _ratio(found: float, figure: _Figure, results: Mapping[str, Any]) -> str:
    ours = results[TRILITH]
    return f" ({found / baseline:.2f}x)" if ours.get("correct") and (baseline := figure(ours)) else ""


def _times(cases: Cases, timer: str) -> str:
    seconds, more = partial(_seconds, timer), dict[str, _Column]()
    if any(len(case["peers"]) > 1 for case in cases.values()):
        more["fastest peer"] = partial(_fastest_peer, seconds)
    if timer == COLD_L2.name:
        more["floor"] = lambda case: duration(case["floor_seconds"]) if case["floor_seconds"] else ""
    return _comparison(cases, seconds, duration, more)


def _shares(cases: Cases, timer: str) -> str:
    def part(case: Mapping[str, Any]) -> str:
        found, whole = (_seconds(each, case["contenders"][TRILITH]) for each in (timer, COLD_L2.name))
        return f"{duration(found)} ({found / whole:.1%})" if found and whole else ""

    return _comparison(cases, partial(_seconds, COLD_L2.name), duration, {timer: part})


def _fastest_peer(seconds: _Figure, case: Mapping[str, Any]) -> str:
    """Of those that were right, unless the run ended before one of them. It is in bold where it beats trilith."""
    results = case["contenders"]
    if any(name in results and results[name].keys() <= {"library"} for name in case["peers"]):
        return ""
    right = [name for name in case["peers"] if results.get(name, {}).get("correct")]
    if not (times := [(time, name) for name in right if (time := seconds(results[name]))]):
        return ""
    time, name = min(times)
    text = name + _ratio(time, seconds, results)
    return f"**{text}**" if time < (seconds(results[TRILITH]) or 0) else text


def _plot(cases: Cases, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    lengths = {name: int(_TOKENS.findall(case["description"])[0]) for name, case in cases.items()}
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="tokens", ylabel="milliseconds", xscale="log", yscale="log")
    for contender in _contenders(cases):
        results = {lengths[name]: case["contenders"].get(contender, {}) for name, case in cases.items()}
        times = {length: _seconds(COLD_L2.name, result) for length, result in results.items() if result.get("correct")}
        points = sorted((length, seconds * 1e3) for length, seconds in times.items() if seconds)
        if points:
            axes.plot([length for length, _ in points], [time for _, time in points], marker="o", label=contender)
    axes.set_xticks(list(lengths.values()), [f"{length // 1024}k" for length in lengths.values()])
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "trilith"}):  # small, and the same for the same figures
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
