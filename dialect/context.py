"""An MLIR context with trilith's dialects loaded."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from trilith.dialect.declared import declare_dialect
from trilith.dialect.families import FAMILIES
from trilith.dialect.grad import Grad
from trilith.dialect.lock import COMPILER_LOCK
from trilith.dialect.mlir import ir, load_torch_dialects, skip_builders
from trilith.dialect.plan import Plan
from trilith.dialect.simt import Simt
from trilith.dialect.tile import Tile
from trilith.dialect.user import User

DIALECTS = (*map(declare_dialect, (*FAMILIES, "tokens")), Grad, User, Tile, Simt, Plan)
_UPSTREAM = ["arith", "cf", "func", "irdl", "llvm", "math", "memref", "scf", "tensor", "vector"]


@cache
def _context() -> ir.Context:
    context = ir.Context(load_on_create_dialects=_UPSTREAM)
    context.enable_multithreading(False)  # Verifiers written in Python would wait for the GIL for ever.
    with context, ir.Location.unknown():
        for dialect in DIALECTS:
            skip_builders(dialect.name)
            dialect.load()
        load_torch_dialects(context)
    return context


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects and few cycles, whose search would take a tenth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enters the process's one context. Threads take turns, since a context is not thread-safe."""
    with COMPILER_LOCK, _collector_paused(), _context() as context, ir.Location.unknown():
        yield context
