"""Reporting an op that neither compiler can take."""

from typing import Any

from trilith.dialect.errors import CompileError
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import diagnostic_at
from trilith.dialect.structure import name_of

NEITHER = "can be compiled by neither trilith nor IREE"


def refusal(op: Any, reason: str) -> CompileError:
    """For an op that was lowered from one of torch's, whose name its location holds."""
    return CompileError(diagnostic_at(op.location, f"'{_origin(op.location) or name_of(op)}' {NEITHER}: {reason}"))


def _origin(location: ir.Location) -> str | None:
    location = ir.Location.from_attr(location.attr)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(_origin, location.locations)), None)
    return str(location.name_str) if isinstance(location, ir.NameLoc) else None
