"""Checks, then times, trilith beside its peers and the floor."""

import argparse
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch

from bench import nsight
from bench.case import TRILITH, Case, Contender, Entry, by_folder
from bench.cases import CASES
from bench.jobs import Finding, Job, attempt, break_down, check_and_time
from bench.machine import for_this_gpu, half_type, survey
from bench.precompile import precompile
from bench.report import Report
from bench.streaming import stream
from bench.triton_tuning import compile_configurations
from trilith._cli.options import positive, runnable_target
from trilith._tools.workers import Pool, spare_cores

_PATIENCE_WITH_SLOW_PEERS = 5
_Step = tuple[str, Job, Finding]  # a label, the job, and where its findings go


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    for pattern in arguments.cases:
        if not any(_matches(case, pattern) for case in CASES):
            parser.error(f"found the case {pattern!r}, expected one of {', '.join(case.name for case in CASES)}")
    cases = [case for case in CASES if any(_matches(case, pattern) for pattern in arguments.cases or ["*"])]
    if arguments.list:
        for case in cases:
            print(f"{case.name}: {case.summary} [{', '.join(contender.name for contender in case.contenders)}]")
        return 0
    _check_profiling(parser, arguments, cases)
    has_gpu = torch.cuda.is_available()
    if not has_gpu and any(case.needs_gpu for case in cases):
        parser.exit(2, "bench: the benchmarks need a GPU, and torch finds none\n")

    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.ncu:
        contender = arguments.ncu_contender or TRILITH
        profiled = [nsight.profile(case.name, contender, arguments.ncu, arguments.out) for case in cases]
        return 0 if all(profiled) else 1
    cases = [for_this_gpu(case) for case in cases]
    report = _measure(cases, arguments, "cuda" if has_gpu else "cpu")
    print(report.markdown(), end="")
    return 0 if report.succeeded else 1


def _measure(cases: Sequence[Case], arguments: argparse.Namespace, device: str) -> Report:
    report, tell = Report(cases), partial(_tell, time.monotonic())
    entries = [(case, each) for case in cases for each in case.contenders if _wanted(each, arguments.peers)]
    target = runnable_target() if arguments.jobs > 1 else None

    def run(steps: Sequence[_Step], timeout: float) -> None:
        for label, finding in _run(steps, device, timeout):
            report.write(arguments.out)
            tell(label, _news(finding))

    for entry in entries:
        report.result(*entry)  # A run that is cut short shows what it did not reach.
    # Slow peers go last, so that such a run has everything else.
    quick, slow = ([entry for entry in entries if entry[1].slow == wanted] for wanted in (False, True))
    for news in precompile(quick, target, arguments.jobs, arguments.timeout) if target else ():
        tell(*news)
    first: list[_Step] = [("the ceilings", partial(survey, half_type()), report.machine)] if device == "cuda" else []
    run(first + _steps(quick, report, arguments.kernels, device), arguments.timeout)
    patience = _PATIENCE_WITH_SLOW_PEERS * arguments.timeout
    for news in compile_configurations(slow, arguments.jobs, patience) if target else ():
        tell(*news)
    for group in by_folder(slow):
        run(_steps(group, report, arguments.kernels, device), patience)
    return report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a name, its first words, or a glob (default: every case)")
    add("--list", action="store_true", help="describe the cases, and run nothing")
    add("--peers", choices=("all", "quick", "none"), default="all", help="quick skips those that tune for minutes")
    add("--kernels", action="store_true", help="also break each time down by kernel")
    add("--ncu", metavar="KERNEL", help="time nothing, and run this kernel of each case under Nsight Compute")
    add("--ncu-contender", metavar="NAME", help=f"whose kernel that is (default: {TRILITH})")
    add("--out", type=Path, default=Path("build/bench"), metavar="FOLDER", help="default: %(default)s")
    add("--jobs", type=positive(int), default=spare_cores(), help="processes that compile first; default: %(default)s")
    add("--timeout", type=float, default=90, metavar="SECONDS", help="for one step, and five times this for slow peers")
    return parser


def _check_profiling(parser: argparse.ArgumentParser, arguments: argparse.Namespace, cases: Sequence[Case]) -> None:
    if not arguments.ncu:
        if arguments.ncu_contender:
            parser.error("--ncu-contender needs --ncu")
        return
    if not arguments.cases:
        parser.error("--ncu needs the name of a case")
    for case in cases:
        names = [contender.name for contender in case.contenders]
        if (arguments.ncu_contender or TRILITH) not in names:
            parser.error(f"found the contender {arguments.ncu_contender!r}, but {case.name} has {', '.join(names)}")
    if not shutil.which("ncu"):
        parser.exit(2, "bench: --ncu needs Nsight Compute's ncu on the PATH\n")


def _matches(case: Case, pattern: str) -> bool:
    return fnmatchcase(case.name, pattern) or case.name.startswith(f"{pattern}-")


def _wanted(contender: Contender, peers: str) -> bool:
    return contender.is_ours or peers == "all" or (peers == "quick" and not contender.slow)


def _steps(entries: Sequence[Entry], report: Report, kernels: bool, device: str) -> list[_Step]:
    """Once the profiler has run in a process it slows every launch there, so breakdowns follow all the timing."""
    timings: list[_Step] = []
    breakdowns: list[_Step] = []
    for case, contender in entries:
        label, result = f"{case.name}, {contender.name}", report.result(case, contender)
        job = partial(attempt, contender=contender, device=device)
        timings.append((label, partial(job, partial(check_and_time, case, contender, device)), result))
        if kernels and case.work:
            breakdown = result.setdefault("breakdown", {})
            breakdowns.append((label, partial(job, partial(break_down, case, contender)), breakdown))
    return timings + breakdowns


def _run(steps: Sequence[_Step], device: str, timeout: float) -> Iterator[tuple[str, Finding]]:
    """Jobs share a process until one raises, crashes or hangs, which costs only its own results."""
    if not steps:
        return
    with Pool(1, device) as pool:
        for label, job, result in steps:
            for value, failure, traceback in stream(pool, job, timeout):
                result.update(finding := {"failure": failure, "traceback": traceback} if failure else value)
                yield label, finding


def _tell(start: float, label: str, news: str) -> None:
    print(f"[{time.monotonic() - start:3.0f} s] {label}: {news}", file=sys.stderr, flush=True)


def _news(finding: Finding) -> str:
    if "failure" in finding:
        return str(finding["traceback"] or finding["failure"])
    if "unavailable" in finding:
        return f"unavailable: {finding['unavailable']}"
    if "correct" in finding:
        return "correct" if finding["correct"] else f"WRONG {finding['errors']}"
    if "seconds" in finding:
        timer, figures = list(finding["seconds"].items())[-1]
        return f"{figures['median'] * 1e3:.4g} ms ({timer})"
    return str(finding.get("library", ", ".join(finding)))


if __name__ == "__main__":
    sys.exit(main())
