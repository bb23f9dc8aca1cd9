"""An ordinary op of torch-mlir's IR as a call of PyTorch's op of the same name."""

from typing import Any

import torch as pytorch

from trilith._runtime.aten import DEVICE, OPERAND, Call
from trilith.dialect import torch
from trilith.dialect.definition import Value
from trilith.dialect.errors import CompileError
from trilith.dialect.parsing import diagnostic_at
from trilith.dialect.structure import name_of, producer

# A graph has values and no strides, so a view may have to copy. torch-mlir writes Python's `%` as fmod.
_RENAMED = dict.fromkeys(("aten.view", "aten._unsafe_view"), "aten.reshape") | {
    "aten.fmod.int": "aten.remainder.int",
    "aten.fmod.float": "aten.remainder.float",
    "aten.index.Tensor_hacked_twin": "aten.index.Tensor",
    "prims.convert_element_type": "aten._to_copy",
    "prim.NumToTensor.Scalar": "aten.scalar_tensor",
}
# These take a number in place of a tensor. It then has a number's precision, and a number's say in the result's dtype.
_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide", "floor_divide", "subtract", "multiply", "divide", "copy")


def draws(op: Any) -> bool:
    """Whether it may draw from torch's generator."""
    try:
        found = Call(*_split(op), (), 0).op
    except ValueError:
        return False
    return found is not None and pytorch.Tag.nondeterministic_seeded in found.tags


def as_call(op: Any) -> tuple[Call, list[Value]]:
    """The call, and the values that are its operands."""
    name, overload = _split(op)
    values = list(op.operands)
    if name.removeprefix("aten.") in _ARITHMETIC:
        values = [(torch.operands_of(each, "prim.NumToTensor.Scalar") or [each])[0] for each in values]
    arguments = list(map(_argument, values))
    operands = [value for value, argument in zip(values, arguments, strict=True) if argument is OPERAND]
    if name == "runtime.assert":
        arguments.append(op.attributes["message"].value)
    try:
        if len(op.regions) or not torch.full_name(op).startswith("torch."):
            raise ValueError("only IREE compiles control flow and other dialects' ops")
        call = Call(name, overload, tuple(arguments), len(op.results))
        call = call._replace(arguments=_completed(call, op))
        call.bind(pytorch.device("cpu"))
    except ValueError as error:
        message = f"'{torch.full_name(op)}' cannot be part of a program: {error}"
        raise CompileError(diagnostic_at(op.location, message)) from None
    return call, operands


def _split(op: Any) -> tuple[str, str]:
    name = torch.full_name(op).removeprefix("torch.")
    parts = _RENAMED.get(name, name).split(".")
    return ".".join(parts[:2]), ".".join(parts[2:])


def _argument(value: Value) -> Any:
    op = producer(value)
    name = "" if op is None else name_of(op)
    if name == "torch.constant.device":
        return DEVICE
    if name in ("torch.derefine", "torch.aten.Int.bool") and (inner := _argument(op.operands[0])) is not OPERAND:
        return inner  # `full(size, True)` must keep its bool.
    if name == "torch.prim.ListConstruct":
        items = list(map(_argument, op.operands))
        return OPERAND if OPERAND in items else items
    return torch.literal(value) if name.startswith("torch.constant.") else OPERAND


def _completed(call: Call, op: Any) -> tuple[Any, ...]:
    """An op that makes a tensor from nothing must be told the device. Defaults at the end are left out."""
    if call.op is None or len(call.arguments) > len(parameters := call.op._schema.arguments):
        return call.arguments
    given = {each.name: each.default_value for each in parameters if each.has_default_value()}
    defaults = dict(given)
    given |= {each.name: argument for each, argument in zip(parameters, call.arguments, strict=False)}
    if missing := [each.name for each in parameters if each.name not in given]:
        raise ValueError(f"found {len(call.arguments)} operands, expected {missing[0]} too")
    if "device" in given and not any(map(torch.is_tensor, op.operands)):
        given["device"] = DEVICE
    result = torch.type_of(op.results[0]) if len(op.results) == 1 else None
    # torch-mlir's numbers for the complex dtypes are not torch's, and its NumToTensor has none.
    if result and (name_of(op) == "torch.prim.NumToTensor.Scalar" or (given.get("dtype") and "<" in result.element)):
        given["dtype"] = dtype_number(getattr(pytorch, torch.DTYPES[result.element]))
    names = [each.name for each in parameters]
    while names and names[-1] in defaults and repr(given[names[-1]]) == repr(defaults[names[-1]]):
        names.pop()
    return tuple(given[name] for name in names)


def dtype_number(dtype: pytorch.dtype) -> int:
    return int(pytorch.ops.prim.dtype(pytorch.empty(0, dtype=dtype, device="meta")))
