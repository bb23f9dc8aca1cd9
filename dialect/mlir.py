"""The one place that names the package which supplies MLIR's Python bindings."""

import importlib
import sys
from types import ModuleType
from typing import Any

from torch_mlir import ir, passmanager, rewrite
from torch_mlir._mlir_libs import _mlir, _torchMlir
from torch_mlir.dialects import ext

__all__ = [
    "ext",
    "fx_importer",
    "ir",
    "load_torch_dialects",
    "passmanager",
    "rewrite",
    "skip_builders",
    "torch_decompositions",
    "upstream",
]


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


def load_torch_dialects(context: ir.Context) -> None:
    """`torch` and `torch_c`. The bindings offer no way to load the second but to run a pass that needs it."""
    _torchMlir.register_dialect(context)
    for dialect in ("torch", "torch_c"):
        skip_builders(dialect)
    loading = passmanager.PassManager.parse("builtin.module(torch-func-backend-type-conversion)")
    loading.run(ir.Module.create().operation)


def fx_importer() -> Any:
    """It has the rewrites that torch-mlir's lowerings expect of a graph. It imports torch, as does the next."""
    return importlib.import_module("torch_mlir.extras.fx_importer")


def torch_decompositions() -> dict[Any, Any]:
    """The rules by which torch should rewrite a graph before it is imported."""
    return dict(importlib.import_module("torch_mlir.extras.fx_decomp_util").get_decomposition_table())
