"""A graph's function: its type, its arguments' names, the weights stored in it and the tensors that it overwrites."""

import math
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, empty, frombuffer, tensor, uint8

from trilith._runtime.arguments import torch_dtype
from trilith._runtime.plan import Argument
from trilith.dialect import torch
from trilith.dialect.definition import Value
from trilith.dialect.errors import CompileError
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import diagnostic_at
from trilith.dialect.structure import emit, name_of, users, walk
from trilith.passes.base import PassError
from trilith.passes.rewriting import terminator

_READ, _WRITE = "torch.copy.to_vtensor", "torch.overwrite.tensor.contents"
_ACCESSES = (_READ, _WRITE, "torch.aten.size.int", "torch.bind_symbolic_shape")
_RESOURCE = re.compile(r'dense_resource<"?(.*?)"?>')
_LISTED, _HEXADECIMAL = re.compile(r'dense<([^"(>]+)>'), re.compile(r'dense<"0x([0-9A-F]*)">')
_BLOB = re.compile(r'^ +"?(.+?)"?: "0x[0-9A-F]{8}([0-9A-F]*)",?$', re.MULTILINE)  # Eight digits give the alignment.


def new_function(inputs: Sequence[ir.Type], results: Sequence[ir.Type]) -> ir.Operation:
    """A module of one function, whose body is still empty."""
    module = ir.Module.create()
    attributes = {"sym_name": ir.StringAttr.get("main"), "function_type": _signature(inputs, results)}
    with ir.InsertionPoint(module.body):
        emit("func.func", [], [], regions=1, **attributes).regions[0].blocks.append(*inputs)
    return module.operation


def function_of(module: ir.Operation) -> Any:
    """The first public function."""
    functions = (op for op in module.regions[0].blocks[0].operations if name_of(op) == "func.func")
    return next((op for op in functions if "sym_visibility" not in op.attributes), None)


def body_of(module: ir.Operation) -> ir.Block:
    return function_of(module).regions[0].blocks[0]


def retype(module: ir.Operation) -> None:
    """States the function's type again, after a change to its arguments or to what it returns."""
    block = body_of(module)
    results = [each.type for each in terminator(block).operands]
    function_of(module).attributes["function_type"] = _signature(block.arguments.types, results)


def _signature(inputs: Sequence[ir.Type], results: Sequence[ir.Type]) -> ir.Attribute:
    return ir.TypeAttr.get(ir.FunctionType.get(list(inputs), list(results)))


def lift_weights(module: ir.Operation) -> list[Tensor]:
    """Turns the function's stored tensors into its last arguments, so that layers which differ only in them match."""
    function = function_of(module)
    literals = [op for op in walk(function) if name_of(op) == "torch.vtensor.literal"]
    if not literals:
        return []
    # The bindings can read a resource only by printing it.
    blobs = dict(_BLOB.findall(module.get_asm(assume_verified=True).rpartition("dialect_resources:")[2]))
    block, names = function.regions[0].blocks[0], argument_names(function)
    weights, arguments = [], {}
    for op in literals:
        key = str(op.attributes["value"]), op.result.type
        if key not in arguments:
            weights.append(_read(op, key[0], blobs))
            arguments[key] = block.add_argument(op.result.type, op.location)
            names.append(f"weight {len(weights) - 1}")
        op.result.replace_all_uses_with(arguments[key])
        op.operation.erase()
    retype(module)
    name_arguments(function, names)
    return weights


def _read(op: Any, printed: str, blobs: dict[str, str]) -> Tensor:
    _, name, shape, _ = describe("a weight", op.result)
    dtype, sizes = torch_dtype(name), [size or 0 for size in shape]
    if not math.prod(sizes):
        return empty(sizes, dtype=dtype)
    if listed := _LISTED.match(printed):
        element = op.attributes["value"].type.element_type
        items = re.findall(r"[^][, ]+", listed[1])
        numbers = [ir.Attribute.parse(each if each.isalpha() else f"{each} : {element}").value for each in items]
        return tensor(numbers, dtype=dtype).expand(math.prod(sizes)).reshape(sizes).clone()
    found = _RESOURCE.match(printed)
    digits = blobs.get(found[1], "") if found else "".join(_HEXADECIMAL.findall(printed))
    if len(digits) != 2 * math.prod(sizes) * dtype.itemsize:
        raise PassError(op, f"needs the values of its {math.prod(sizes)} elements, found {len(digits) // 2} bytes")
    return frombuffer(bytearray.fromhex(digits), dtype=uint8).view(dtype).view(sizes).clone()  # which aligns it


def describe(name: str, value: Value) -> Argument:
    """A tensor that a program or one of its parts takes or gives."""
    found = torch.type_of(value)
    if found is None or found.element not in torch.DTYPES:
        expected = f"a tensor of known rank that holds {', '.join(torch.DTYPES)}"
        raise CompileError(diagnostic_at(value.location, f"{name}: found {value.type}, expected {expected}"))
    return Argument(name, torch.DTYPES[found.element], found.sizes)


def argument_names(function: Any) -> list[str]:
    count = len(function.regions[0].blocks[0].arguments)
    stated = function.attributes["arg_attrs"] if "arg_attrs" in function.attributes else [{}] * count
    named = [getattr(each["trilith.name"], "value", None) if "trilith.name" in each else None for each in stated]
    return [name if isinstance(name, str) else f"argument {number}" for number, name in enumerate(named)]


def name_arguments(function: Any, names: list[str]) -> None:
    attributes = [ir.DictAttr.get({"trilith.name": ir.StringAttr.get(name)}) for name in names]
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)


def take_updates(function: Any) -> dict[int, Value]:
    """The last value of each `!torch.tensor` argument that is overwritten, by its number. It becomes a `vtensor`."""
    block, updates = function.regions[0].blocks[0], {}
    mutable = [each for each in block.arguments if str(each.type).startswith("!torch.tensor") and torch.type_of(each)]
    for argument in mutable:
        for op in users(argument):
            if name_of(op) not in _ACCESSES or op.operation.block != block:
                raise PassError(op, "takes a mutable tensor, expected a graph that torch has made functional")
        argument.set_type(torch.known_type(argument).torch)
    latest = {argument: argument for argument in mutable}
    for op in list(block.operations):
        if name_of(op) == _READ and op.operands[0] in latest:
            op.result.replace_all_uses_with(latest[op.operands[0]])
            op.operation.erase()
        elif name_of(op) == _WRITE and (argument := op.operands[1]) in latest:
            latest[argument] = updates[ir.BlockArgument(argument).arg_number] = op.operands[0]
            op.operation.erase()
    return updates
