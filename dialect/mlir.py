"""The one place that names the package which supplies MLIR's Python bindings."""

import importlib
import sys
from types import ModuleType

from torch_mlir import ir, passmanager
from torch_mlir._mlir_libs import _mlir
from torch_mlir.dialects import ext

__all__ = ["ext", "ir", "passmanager", "skip_builders", "upstream"]


def upstream(dialect: str) -> ModuleType:
    """The generated builders of an upstream dialect. The large ones are slow to import, so ask where they are used."""
    return importlib.import_module(f"torch_mlir.dialects.{dialect}")


def skip_builders(dialect: str) -> None:
    """Stops the bindings importing a dialect's builders when they meet its ops.

    Where there are none they would search the disk again for every op, which costs more than the rest of a visit.
    """
    name = f"torch_mlir.dialects.{dialect}"
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        _mlir.globals._check_dialect_module_loaded(dialect)
        del sys.modules[name]
