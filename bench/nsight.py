"""One kernel of one contender under Nsight Compute. Run as a module, this is the process that ncu watches."""

import re
import subprocess
import sys
from pathlib import Path

import torch

from bench.cases import CASES
from bench.jobs import prepare
from bench.machine import for_this_gpu


def profile(case: str, contender: str, kernel: str, folder: Path) -> bool:
    """Prints and keeps ncu's report on the kernel's first launch in a warm call. False if there is none."""
    report = folder / (re.sub(r"[^\w-]+", "_", f"{case}-{contender}-{kernel}") + ".ncu-rep")
    report.unlink(missing_ok=True)
    options = {
        "--clock-control": "none",  # By default ncu locks the GPU's clocks, for everyone who shares it.
        "--profile-from-start": "off",
        "--kernel-name": kernel,
        "--launch-count": "1",
        "--set": "full",
        "--page": "details",
        "--export": str(report),
    }
    words = [word for pair in options.items() for word in pair]
    status = subprocess.run(["ncu", *words, sys.executable, "-m", __name__, case, contender], check=False).returncode
    if status or not report.exists():  # ncu succeeds even where no kernel has the name
        print(f"bench: ncu profiled no kernel {kernel!r} of {case}; --kernels lists their names", file=sys.stderr)
        return False
    print(f"wrote {report}")
    return True


def launch(case_name: str, contender_name: str) -> None:
    """The first call compiles and tunes, out of ncu's sight."""
    case = for_this_gpu(next(each for each in CASES if each.name == case_name))
    contender = next(each for each in case.contenders if each.name == contender_name)
    if contender.library:
        contender.library.load()
    trial = prepare(case, contender, "cuda")
    trial.run()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        trial.run()
        torch.cuda.synchronize()


if __name__ == "__main__":
    launch(*sys.argv[1:])
