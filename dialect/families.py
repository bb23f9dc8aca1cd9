"""The families of ops. This is the only list of them: what they share finds each family's part by its name."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

FAMILIES = ("nsa", "kda", "dspark")


def family_modules(pattern: str) -> list[ModuleType]:
    """Imports a module such as `trilith.passes.{}.pipeline`, for each family that has it."""
    return [import_module(name) for name in map(pattern.format, FAMILIES) if find_spec(name)]
