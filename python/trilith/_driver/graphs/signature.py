"""A graph's function: the tensors that it takes, the weights stored in it and the tensors that it overwrites."""

import math
import re
from typing import Any

from torch import Tensor, empty, frombuffer, tensor, uint8

from trilith._runtime.arguments import torch_dtype
from trilith._runtime.plan import Argument
from trilith.dialect import torch
from trilith.dialect.definition import Value
from trilith.dialect.function import argument_names, function_of, name_arguments, retype
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, users, walk
from trilith.passes.base import PassError

_READ, _WRITE = "torch.copy.to_vtensor", "torch.overwrite.tensor.contents"
_ACCESSES = (_READ, _WRITE, "torch.aten.size.int", "torch.bind_symbolic_shape")
_RESOURCE = re.compile(r'dense_resource<"?(.*?)"?>')
_LISTED, _HEXADECIMAL = re.compile(r'dense<([^"(>]+)>'), re.compile(r'dense<"0x([0-9A-F]*)">')
_BLOB = re.compile(r'^ +"?(.+?)"?: "0x[0-9A-F]{8}([0-9A-F]*)",?$', re.MULTILINE)  # Eight digits give the alignment.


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
    _, name, shape, *_ = describe("a weight", op.result)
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
    """A tensor that a program takes."""
    dtype = torch.dtype_of(name, value)
    return Argument(name, dtype, torch.known_type(value).sizes)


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
