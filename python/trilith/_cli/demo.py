"""Compiles the ops for every target, runs them, and checks them against the float64 reference.

A target's code runs on the GPU if there is one that can run it, and on the emulator if not.
"""

import argparse
import re
from collections.abc import Sequence

import torch

from trilith._cli.options import choose_entries, runnable_target
from trilith._tools.capture import programs_of
from trilith._tools.catalogue import ENTRIES, Case
from trilith._tools.catalogue.problem import worst
from trilith._tools.text import duration
from trilith._tools.timing import gpu_seconds
from trilith.dialect.targets import ALL_TARGETS, TARGETS

_OPS = [name for name, entry in ENTRIES.items() if entry.in_demo]
_MATRIX_INSTRUCTION = re.compile(r"\b(\w*mma)\.[\w.]*?(m\d+n\d+k\d+)|\b(v_mfma_\w+)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("trilith demo", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"default: {' '.join(_OPS)}")
    parser.add_argument("--target", action="append", choices=ALL_TARGETS, help="only this target; may be repeated")
    parser.add_argument("--emulate", action="store_true", help="use the emulator even if there is a GPU")
    options = parser.parse_args(argv)
    entries = choose_entries(parser, options.ops or _OPS)
    targets = list(dict.fromkeys(options.target or TARGETS))
    on_gpu = [] if options.emulate else [target for target in targets if runnable_target(target)]
    groups = {"cuda": on_gpu, "cpu": [target for target in targets if target not in on_gpu]}
    verdicts: list[bool] = []
    for device, group in groups.items():
        for entry in entries if group else ():
            shape = entry.shape if device == "cuda" else {**entry.shape, **entry.emulated}
            cases = [Case(entry, shape, torch.float16, target, device) for target in group]
            place = torch.cuda.get_device_name() if device == "cuda" else "the emulator"
            print(f"{entry.summary}: {cases[0].sizes}, on {place}")
            print(_row("target", "error", "time" if device == "cuda" else "", "matrix instructions"))
            verdicts += map(_show, cases)
            print()
    wrong = verdicts.count(False)
    verdict = f"{wrong} of {len(verdicts)} results are not" if wrong else f"All {len(verdicts)} results are"
    print(f"{verdict} within their tolerances of the float64 reference.")
    return 1 if wrong else 0


def _show(case: Case) -> bool:
    """On a GPU, the same kernels are checked on a shorter case than is timed."""
    time = ""
    _, error = worst((case.shortened() if case.device == "cuda" else case).errors())
    if case.device == "cuda":
        with case.running():
            time = duration(gpu_seconds(case.problem().run))
    print(_row(case.target, f"{error.found:.1e}", time, _matrix_instructions(case)), flush=True)
    return error.passes


def _row(target: str, error: str, time: str, instructions: str) -> str:
    return f"  {target:<8}{error:<9}{f'{time:>12}  ' if time else ''}{instructions}"


def _matrix_instructions(case: Case) -> str:
    kernels = (kernel for program in programs_of(case) for kernel in program.kernels)
    matches = (match for kernel in kernels for match in _MATRIX_INSTRUCTION.findall(kernel.assembly))
    return ", ".join(sorted({".".join(filter(None, match)) for match in matches})) or "none"
