"""The steps of compilation, each of which gives a JSON value for the disk cache.

The emulator needs only the first, so it waits neither for LLVM nor for a linker.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from trilith._runtime import cache
from trilith._runtime.plan_reader import read_plan
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dialect.packing import pack, unpack
from trilith.dialect.parsing import diagnostic_at, parse_module
from trilith.dialect.printing import print_module
from trilith.dialect.structure import TARGET_ATTRIBUTE
from trilith.lowering import kernelwise, workers
from trilith.lowering.aliases import aliases_of
from trilith.lowering.pipeline import STAGES, choose_target, lower, stage_of


def lower_to_simt(source: str, filename: str, target: str | None, default: str | None = None) -> dict[str, Any]:
    """The target, the plan, the IR of each stage from the source's own to simt, and the units of the last.

    A stage is a list of packed modules: the whole, or else the host and then each kernel. A unit is one of the modules
    that hold kernels, from which machine code and the emulator's description are made.
    """
    with mlir_context():
        module = parse_module(source, filename)
        if target is None and TARGET_ATTRIBUTE not in module.attributes:
            target = default
        target, stages = choose_target(module, target), {stage_of(module): [pack(module)]}
        names: list[str] = []
        while stage_of(module) not in ("simt", "llvm"):
            if kernelwise.is_separable(module):
                names = _lower_kernelwise(module, stages)
            else:
                lower(module, stage := STAGES[STAGES.index(stage_of(module)) + 1], target)
                stages[stage] = [pack(module)]
        whole, *kernels = stages[stage_of(module)]
        aliases = aliases_of(module)
        units = [_unit(each, {name: aliases.get(name, [])}) for name, each in zip(names, kernels, strict=True)]
        summary = {"target": target, "plan": read_plan(module).to_json(), "stages": list(stages)}
        return summary | stages | {"units": units or [_unit(whole, aliases)], "digest": _digest(stages)}


def _lower_kernelwise(module: ir.Operation, stages: dict[str, list[str]]) -> list[str]:
    """Leaves the host in `module`, at the simt stage, and gives the kernels' names."""
    texts = kernelwise.split(module)
    lower(module, "scheduled")
    jobs = list(zip(texts, kernelwise.launch_assumptions(module), strict=True))
    kernels = cache.fetch_kernels(
        [("simt", *job) for job in jobs],
        lambda missing: workers.run_all(kernelwise.kernel_to_simt, [jobs[number] for number in missing]),
    )
    stages.setdefault("scheduled", [pack(module), *(each["scheduled"] for each in kernels)])
    kernelwise.host_to_simt(module, kernels)
    stages["simt"] = [pack(module), *(each["simt"] for each in kernels)]
    return [each["name"] for each in kernels]


def _unit(packed: str, aliases: Any) -> dict[str, Any]:
    return {"digest": _digest(packed), "aliases": aliases}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def generate_code(units: Sequence[str], aliases: Sequence[Any]) -> list[Any]:
    return workers.run_all(kernelwise.machine_code, list(zip(units, aliases, strict=True)))


def describe_kernels(units: Sequence[str]) -> list[Any]:
    """What the emulator runs."""
    from trilith._emulator.storing import describe

    return workers.run_all(describe, [(unit,) for unit in units])


def print_stage(modules: Sequence[str], stage: str) -> str:
    """The text of `stage`, from the packed modules of that stage or of the one before."""
    with mlir_context():
        module = kernelwise.link(unpack(modules[0]), modules[1:])
        lower(module, stage)
        # Traced IR comes from no file, and its locations would only hide those that it gets when it is parsed again.
        traced = stage == STAGES[0] and not diagnostic_at(module.location, "").filename
        return print_module(module, locations=not traced)
