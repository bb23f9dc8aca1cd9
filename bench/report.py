"""The results so far, as JSON and as Markdown tables."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bench.case import TRILITH, Case, Contender, Timer
from bench.jobs import Finding
from trilith._tools.text import duration, table

_HEADINGS = ("case", "timer", "contender", "median", "p10 to p90", "over trilith", "check")
_LONGEST_TEXT = 100


class Report:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases
        self.machine: Finding = {"date": datetime.now(UTC).isoformat(timespec="seconds")}
        self._results: dict[str, dict[str, Finding]] = {case.name: {} for case in cases}

    def result(self, case: Case, contender: Contender) -> Finding:
        """Where a contender's findings are gathered. It is in the report once this has been asked for."""
        return self._results[case.name].setdefault(contender.name, {})

    @property
    def succeeded(self) -> bool:
        results = [result for results in self._results.values() for result in results.values()]
        return all(result.get("correct") or "unavailable" in result for result in results) and not any(self._failures())

    def write(self, folder: Path) -> None:
        cases = {
            case.name: {
                "description": case.summary,
                "work": case.work and case.work._asdict(),
                "floor_seconds": self._floor(case),
                "peers": [each.name for each in case.contenders if each.is_peer],
                "contenders": self._results[case.name],
            }
            for case in self._cases
        }
        document = _finite({"machine": self.machine, "cases": cases})
        (folder / "results.json").write_text(json.dumps(document, indent=2) + "\n")
        (folder / "results.md").write_text(self.markdown())

    def markdown(self) -> str:
        rows = [row for case in self._cases for timer in case.timers for row in self._rows(case, timer)]
        descriptions = "\n".join(f"- `{case.name}`: {case.summary}" for case in self._cases)
        sections = [self._heading(), descriptions, *self._breakdowns(), table(_HEADINGS, rows)]
        sections += [*self._memory(), *self._failures()]
        return "\n\n".join(sections) + "\n"

    def _heading(self) -> str:
        machine = self.machine
        results = [result for results in self._results.values() for result in results.values()]
        versions = ", ".join([*(" ".join(pair) for pair in machine.get("versions", {}).items()), *libraries(results)])
        heading = f"{machine.get('card', 'Unknown card')}, {machine['date']}. {versions}."
        if "flops_per_second" in machine:
            copy, gemm = machine["bytes_per_second"] / 1e12, machine["flops_per_second"] / 1e12
            heading += f"\nCeilings: copy {copy:.2f} TB/s, 16-bit GEMM {gemm:.0f} TFLOP/s."
        return heading

    def _floor(self, case: Case) -> float | None:
        if case.work is None or "flops_per_second" not in self.machine:
            return None
        flops, moved = case.work
        return float(max(flops / self.machine["flops_per_second"], moved / self.machine["bytes_per_second"]))

    def _rows(self, case: Case, timer: Timer) -> Iterator[tuple[str, ...]]:
        results = self._results[case.name]
        ours = results.get(TRILITH, {})
        baseline = ours.get("seconds", {}).get(timer.name) if ours.get("correct") else None

        def ratio(seconds: float) -> str:
            return f"{seconds / baseline['median']:.2f}x" if baseline else ""

        for name, result in results.items():
            figures = ("", "", "")
            if time := result.get("seconds", {}).get(timer.name):
                spread = f"{duration(time['low'])} to {duration(time['high'])}"
                figures = (duration(time["median"]), spread, ratio(time["median"]) if result["correct"] else "")
            yield case.name, timer.name, name, *figures, _verdict(result)
        if timer.has_floor and (floor := self._floor(case)):
            yield case.name, timer.name, "floor", duration(floor), "", ratio(floor), ""

    def _breakdowns(self) -> Iterator[str]:
        for case, results in self._results.items():
            for name, result in results.items():
                if kernels := result.get("breakdown", {}).get("kernels"):
                    rows = [(kernel[:_LONGEST_TEXT], duration(seconds)) for kernel, seconds in kernels.items()]
                    yield table((f"{case}, {name}: kernel", "time in a call"), rows)

    def _memory(self) -> Iterator[str]:
        rows = [
            (case, name, f"{result['peak_bytes'] / 1e9:.2f} GB")
            for case, results in self._results.items()
            for name, result in results.items()
            if "peak_bytes" in result
        ]
        if rows:
            yield table(("case", "contender", "peak memory beyond the inputs"), rows)

    def _failures(self) -> Iterator[str]:
        named = {f"{case}, {name}": each for case, results in self._results.items() for name, each in results.items()}
        for name, result in {"The ceilings": self.machine, **named}.items():
            for label, part in ((name, result), (f"The breakdown of {name}", result.get("breakdown", {}))):
                if "failure" in part:
                    yield f"{label} failed: {part['failure'].splitlines()[0]}"


def _verdict(result: Finding) -> str:
    words = [f"{name} {error['found']:.1e}" for name, error in result.get("errors", {}).items()]
    if result.get("correct") is False:
        words.insert(0, "WRONG")
    if "failure" in result:
        words.insert(0, "FAILED")
    return ", ".join(words) or ("unavailable" if "unavailable" in result else "not run")


def libraries(results: Iterable[Finding]) -> list[str]:
    """The names and versions of those that gave these results."""
    return sorted({result["library"] for result in results if "library" in result})


def _finite(value: Any) -> Any:
    """JSON has no infinity, which is the error of a result with a NaN in it."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
