"""What NVIDIA's assembler makes of PTX. Programs do not need it, since the driver assembles; tests and reports do."""

import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# Where releases 13 and 12 of PyPI's nvidia-cuda-nvcc put it.
_WHEEL_PATHS = ("nvidia/cu13/bin/ptxas", "nvidia/cuda_nvcc/bin/ptxas")
# Reported only as information, though each costs most of Hopper's speed: C7508 is a setmaxnreg that was ignored, and
# the others are wgmma instructions made to wait for each other.
_SERIALISED = re.compile(r"\bC75(08|1\d)\b")


@dataclass(frozen=True)
class PtxasReport:
    cubin: bytes
    registers: int
    spill_bytes: int  # of spill stores
    stack_bytes: int
    serialised: tuple[str, ...]  # ptxas's own lines


def find_ptxas() -> str | None:
    for folder in sys.path:
        for relative in _WHEEL_PATHS:
            if found := shutil.which(Path(folder, relative).absolute()):
                return str(found)
    return shutil.which("ptxas")


def run_ptxas(ptx: str, arch: str) -> PtxasReport:
    """Assembles the PTX of one kernel. Raises RuntimeError if ptxas is missing or refuses it."""
    ptxas = find_ptxas()
    if ptxas is None:
        raise RuntimeError("ptxas was not found: install nvidia-cuda-nvcc, or put the CUDA toolkit on PATH")
    with tempfile.TemporaryDirectory(prefix="trilith-") as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [ptxas, f"-arch={arch}", "-v", str(source), "-o", str(cubin)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"ptxas failed for {arch}:\n{done.stdout}")
        return PtxasReport(
            cubin=cubin.read_bytes(),
            registers=_figure(r"Used (\d+) registers", done.stdout),
            spill_bytes=_figure(r"(\d+) bytes spill stores", done.stdout),
            stack_bytes=_figure(r"(\d+) bytes stack frame", done.stdout),
            serialised=tuple(line for line in done.stdout.splitlines() if _SERIALISED.search(line)),
        )


def _figure(pattern: str, log: str) -> int:
    figures = re.findall(pattern, log)
    if not figures:
        raise RuntimeError(f"ptxas reported nothing that matches {pattern!r}:\n{log}")
    return max(map(int, figures))
