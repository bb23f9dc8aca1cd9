"""A module's public function: making it, its type, and its arguments' names."""

from collections.abc import Iterable, Sequence
from typing import Any

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of

NAME_ATTRIBUTE = "trilith.name"


def new_function(inputs: Sequence[ir.Type], results: Sequence[ir.Type] = (), name: str = "main") -> ir.Operation:
    """A module of one function, whose body is still empty."""
    module = ir.Module.create()
    attributes = {"sym_name": ir.StringAttr.get(name), "function_type": _signature(inputs, results)}
    with ir.InsertionPoint(module.body):
        ir.Operation.create("func.func", attributes=attributes, regions=1).regions[0].blocks.append(*inputs)
    return module.operation


def functions_of(module: ir.Operation) -> list[Any]:
    return [op for block in module.regions[0].blocks for op in block.operations if name_of(op) == "func.func"]


def function_of(module: ir.Operation) -> Any:
    """The first that is public, or None."""
    return next((op for op in functions_of(module) if "sym_visibility" not in op.attributes), None)


def body_of(module: ir.Operation) -> ir.Block:
    return function_of(module).regions[0].blocks[0]


def retype(module: ir.Operation) -> None:
    """States the function's type again, after a change to its arguments or to what it returns."""
    block = body_of(module)
    results = [each.type for each in list(block.operations)[-1].operands]
    function_of(module).attributes["function_type"] = _signature(block.arguments.types, results)


def argument_names(function: Any) -> list[str]:
    count = len(function.regions[0].blocks[0].arguments)
    stated = function.attributes["arg_attrs"] if "arg_attrs" in function.attributes else [{}] * count
    named = [getattr(each[NAME_ATTRIBUTE], "value", None) if NAME_ATTRIBUTE in each else None for each in stated]
    return [name if isinstance(name, str) else f"argument {number}" for number, name in enumerate(named)]


def name_arguments(function: Any, names: Iterable[str]) -> None:
    attributes = [ir.DictAttr.get({NAME_ATTRIBUTE: ir.StringAttr.get(name)}) for name in names]
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)


def argument_attributes(argument: Value) -> dict[str, ir.Attribute]:
    attributes = argument.owner.owner.attributes
    stated = attributes["arg_attrs"][ir.BlockArgument(argument).arg_number] if "arg_attrs" in attributes else ()
    return {each.name: each.attr for each in stated}


def mark_argument(argument: Value, name: str, mark: ir.Attribute) -> None:
    marks = list(map(argument_attributes, argument.owner.arguments))
    marks[ir.BlockArgument(argument).arg_number][name] = mark
    argument.owner.owner.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in marks])


def _signature(inputs: Sequence[ir.Type], results: Sequence[ir.Type]) -> ir.Attribute:
    return ir.TypeAttr.get(ir.FunctionType.get(list(inputs), list(results)))
