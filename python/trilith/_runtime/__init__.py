"""Compiled programs and how they run. Only `compiler` and `plan_reader` import MLIR, and only on a cache miss."""

from trilith._runtime.program import Program, cached_program, program_from_ir
from trilith._runtime.targeting import current_target, emulate, target

__all__ = ["Program", "cached_program", "current_target", "emulate", "program_from_ir", "target"]
