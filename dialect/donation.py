"""A function may overwrite the arguments that it marks as donated, and their caller then sees the new contents."""

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir

DONATED = "trilith.donated"


def is_donated(argument: Value) -> bool:
    attributes = argument.owner.owner.attributes
    return "arg_attrs" in attributes and DONATED in attributes["arg_attrs"][ir.BlockArgument(argument).arg_number]


def donate(argument: Value) -> None:
    attributes = argument.owner.owner.attributes
    stated = attributes["arg_attrs"] if "arg_attrs" in attributes else [()] * len(argument.owner.arguments)
    marks = [{each.name: each.attr for each in own} for own in stated]
    marks[ir.BlockArgument(argument).arg_number][DONATED] = ir.UnitAttr.get()
    attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in marks])
