"""The one place that names the package which supplies MLIR's Python bindings."""

import importlib
from types import ModuleType

from torch_mlir import ir, passmanager
from torch_mlir.dialects import ext

__all__ = ["ext", "ir", "passmanager", "upstream"]


def upstream(dialect: str) -> ModuleType:
    """The generated builders of an upstream dialect. The large ones are slow to import, so ask where they are used."""
    return importlib.import_module(f"torch_mlir.dialects.{dialect}")
