"""A function may overwrite the arguments that it marks as donated, and their caller then sees the new contents."""

from trilith.dialect.definition import Value
from trilith.dialect.function import argument_attributes, mark_argument
from trilith.dialect.mlir import ir

DONATED = "trilith.donated"


def is_donated(argument: Value) -> bool:
    return DONATED in argument_attributes(argument)


def donate(argument: Value) -> None:
    mark_argument(argument, DONATED, ir.UnitAttr.get())
