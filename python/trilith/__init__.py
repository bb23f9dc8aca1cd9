"""An MLIR compiler for Native Sparse Attention, Kimi Delta Attention and DSpark."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trilith import dspark as dspark
    from trilith import kda as kda
    from trilith import nsa as nsa
    from trilith import tile as tile
    from trilith._driver.compile import compile
    from trilith._driver.loading import load
    from trilith._integrations.fla import patch_fla
    from trilith._integrations.transformers import patch_transformers, unpatch_transformers
    from trilith._runtime import Program, emulate, target
    from trilith._torch.cache import Cache
    from trilith.dialect.errors import CompileError

__all__ = [
    "Cache",
    "CompileError",
    "Program",
    "compile",
    "emulate",
    "load",
    "patch_fla",
    "patch_transformers",
    "target",
    "unpatch_transformers",
]
__version__ = "0.1.0"

# These load on first use: most of them need torch, which takes seconds to import and which the commands can do without.
_HOMES = {
    "Cache": "trilith._torch.cache",
    "CompileError": "trilith.dialect.errors",
    "Program": "trilith._runtime",
    "compile": "trilith._driver.compile",
    "emulate": "trilith._runtime",
    "load": "trilith._driver.loading",
    "patch_fla": "trilith._integrations.fla",
    "patch_transformers": "trilith._integrations.transformers",
    "target": "trilith._runtime",
    "unpatch_transformers": "trilith._integrations.transformers",
}
_MODULES = ("dspark", "kda", "nsa", "tile")

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"trilith.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'trilith' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
