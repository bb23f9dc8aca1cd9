"""Importing this makes SGLang's Triton kernels importable, from its wheel, without the engine and its libraries.

The packages on the way to them are entered without running their `__init__.py`. What the kernels ask of the engine,
which is the kind of GPU and a few settings at their defaults, is answered here.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

_PACKAGES = ("", "srt", "kernels", "kernels.jit", "kernels.ops")
_KERNEL_PACKAGES = ("attention", "mamba", "speculative")


def _provide(name: str, **contents: object) -> None:
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(contents)


def _enter_packages() -> None:
    spec = find_spec("sglang")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'sglang'")
    for package in (*_PACKAGES, *(f"kernels.ops.{name}" for name in _KERNEL_PACKAGES)):
        folder = Path(next(iter(spec.submodule_search_locations)), *package.split("."))
        _provide(f"sglang.{package}".rstrip("."), __path__=[str(folder)])


def _answer_for_the_engine() -> None:
    if torch.version.hip:
        raise ImportError("SGLang has other kernels for AMD's GPUs, which these cases do not call")
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    triton = import_module("triton")
    absent = dict.fromkeys(("is_cpu", "is_hip", "is_npu", "is_gfx95_supported", "cpu_has_amx_support"), lambda: False)
    _provide(
        "sglang.srt.utils",
        **absent,
        is_cuda=torch.cuda.is_available,
        is_sm90_supported=lambda: major == 9,
        get_device_sm=lambda: 10 * major + minor,
        cdiv=triton.cdiv,
        next_power_of_2=triton.next_power_of_2,
    )
    _provide("sglang.srt.utils.common", torch_release=tuple(map(int, torch.__version__.split(".")[:2])))
    _provide(
        "sglang.srt.environ", envs=SimpleNamespace(SGLANG_ENABLE_FP8_BLOCK_GEMV=SimpleNamespace(get=lambda: False))
    )
    _provide("sglang.srt.batch_invariant_ops", is_batch_invariant_mode_enabled=lambda: False)
    _provide("sglang.kernels.jit.utils", is_arch_support_pdl=lambda: major >= 9)


_enter_packages()
_answer_for_the_engine()
