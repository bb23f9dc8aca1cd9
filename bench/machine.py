"""The card, what it can run, the versions, and the two ceilings from which floors are worked out."""

import importlib.metadata
import platform
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from bench.case import Case, Contender, Draw
from bench.timers import COLD_L2
from trilith._cli.options import dtype_for, runnable_target

_PACKAGES = ("trilith", "torch", "torch-mlir", "llvmlite", "triton")
_COPY_BYTES = 1 << 30
_GEMM_SIZE = 8192


def half_type() -> torch.dtype:
    """bfloat16, or float16 on a card without it."""
    return dtype_for(target) if (target := runnable_target()) else torch.bfloat16


def for_this_gpu(case: Case) -> Case:
    """With a dtype that it has, and without the targets and libraries that it cannot run."""
    contenders = tuple(filter(_can_run, case.contenders))
    return replace(case, contenders=contenders, dtype=half_type() if case.dtype == torch.bfloat16 else case.dtype)


def _can_run(contender: Contender) -> bool:
    target = contender.library.target if contender.library else contender.target
    return target is None or bool(runnable_target(target))


def survey(dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda, "driver": _driver_version()}
    versions |= {"hip": torch.version.hip} | {name: _package_version(name) for name in _PACKAGES}
    yield {"card": torch.cuda.get_device_name(), "versions": {name: text for name, text in versions.items() if text}}

    draw = Draw("cuda", dtype, seed=0)
    source = draw.normal(_COPY_BYTES // 4, dtype=torch.float32)
    copy = torch.empty_like(source)
    yield {"bytes_per_second": 2 * _COPY_BYTES / median(COLD_L2.measure(lambda: copy.copy_(source)))}
    a, b = (draw.normal(_GEMM_SIZE, _GEMM_SIZE) for _ in range(2))
    yield {"flops_per_second": 2 * _GEMM_SIZE**3 / median(COLD_L2.measure(lambda: a @ b.T))}


def _package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None
