"""The two halves of compilation, each of which gives a JSON value for the disk cache.

The emulator needs only the first half, so it waits neither for LLVM nor for a linker.
"""

import base64
import hashlib
from typing import Any

from trilith._runtime.plan_reader import read_plan
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import diagnostic_at, located_errors, parse_module, parse_verified
from trilith.dialect.structure import TARGET_ATTRIBUTE
from trilith.lowering.pipeline import STAGES, choose_target, lower, print_module, stage_of


def lower_to_simt(source: str, filename: str, target: str | None, default: str | None = None) -> dict[str, Any]:
    """The target, the plan, the IR of each stage from the source's own to simt, and a digest of the last."""
    with mlir_context():
        module = parse_module(source, filename)
        if target is None and TARGET_ATTRIBUTE not in module.attributes:
            target = default
        target, first = choose_target(module, target), stage_of(module)
        # Traced IR comes from no file, and its locations would only hide those that it gets when it is parsed again.
        traced = first == STAGES[0] and not diagnostic_at(module.location, "").filename
        stages = {first: print_module(module, locations=not traced)}
        for stage in STAGES[STAGES.index(first) + 1 : STAGES.index("simt") + 1]:
            lower(module, stage, target)
            stages[stage] = print_module(module)
        *_, last = stages.values()
        digest = hashlib.sha256(last.encode()).hexdigest()
        return {"target": target, "stages": stages, "digest": digest, "plan": read_plan(module).to_json()}


def generate_code(printed: str) -> dict[str, Any]:
    """The llvm stage and the machine code, from the last IR that `lower_to_simt` printed."""
    from trilith.lowering.machine_code import assemble

    with mlir_context(), located_errors():
        module = parse_verified(printed)
        lower(module, "llvm")
        kernels = [vars(code) | {"image": base64.b64encode(code.image).decode()} for code in assemble(module)]
        return {"llvm": print_module(module), "kernels": kernels}
