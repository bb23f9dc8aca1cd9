"""IREE's compiler, which runs as a process of its own: it has another LLVM, and a crash there should end only that."""

import re

from trilith.dialect.errors import CompileError, Diagnostic
from trilith.dialect.targets import find_target

CPU = "cpu"  # stands for a target: IREE's code for the host, which runs beside the emulator
_ARCHITECTURES = {"sm_90a": "sm_80"}  # IREE knows no later NVIDIA chip, whose driver takes this one's PTX.
# For some products IREE gives a T4 an instruction that it lacks. For this older chip it uses no tensor cores.
_FALLBACKS = {"sm_75": "--iree-cuda-target=sm_60"}
_PLACE = re.compile(r"^(.+?):(\d+):(\d+): error: ", re.MULTILINE)
_REASON = re.compile(r": error: (.*)")
_NAMED = re.compile(r'loc\("(torch\.[\w.]+)"\((#loc\d*)\)\)')
_LONGEST_REASON = 1000


def options(target: str) -> list[str]:
    if target == CPU:  # Any processor of this architecture will run it, since a program may be saved.
        device = ["hal-target-device=local", "hal-local-target-device-backends=llvm-cpu", "llvmcpu-target-cpu=generic"]
    elif (row := find_target(target)).vendor == "amd":
        device = ["hal-target-device=hip", f"rocm-target={row.chip}"]
    else:
        device = ["hal-target-device=cuda", f"cuda-target={_ARCHITECTURES.get(target, target)}"]
    return [f"--iree-{each}" for each in (*device, "input-demote-f64-to-f32=false")]


def compile_linalg(text: str, target: str) -> bytes:
    try:
        from iree.compiler import tools
    except ImportError:
        raise RuntimeError(
            "ordinary ops are compiled by IREE, which was not found: install iree-base-compiler"
        ) from None
    attempts = [options(target)]
    if target in _FALLBACKS:
        attempts.append([_FALLBACKS[target] if "cuda-target" in each else each for each in attempts[0]])
    for attempt in attempts:
        try:
            return bytes(tools.compile_str(text, extra_args=attempt))
        except tools.CompilerToolError as error:
            report = str(error)
    raise CompileError(_explain(report, text, target))


def _explain(report: str, text: str, target: str) -> Diagnostic:
    """IREE fuses ops before it fails, and gives the line of the first. The text says which of torch's stood there."""
    found = _PLACE.search(report)
    filename, line, column = (found[1], int(found[2]), int(found[3])) if found else ("", 0, 0)
    aliases = re.findall(rf'(?m)^(#loc\d*) = loc\("{re.escape(filename)}":{line}:{column}\)', text)
    names = dict.fromkeys(name for name, alias in _NAMED.findall(text) if alias in aliases)
    subject = " or ".join(f"'{name}'" for name in names) or "a part of the graph"
    reasons = "; ".join(dict.fromkeys(_REASON.findall(report))) or report
    message = f"{subject}, or an op fused with it, can be compiled by neither trilith nor IREE for {target}"
    return Diagnostic(f"{message}: {reasons[:_LONGEST_REASON]}", filename, line, column)
