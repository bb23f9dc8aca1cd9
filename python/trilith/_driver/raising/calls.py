"""Builds the composite ops for one `torch.operator`, as a direct call of the op would."""

from itertools import compress
from typing import Any

from trilith._driver.emit import emit_call
from trilith._torch.checks import accept, mismatch
from trilith._torch.operator import Fields, Operator
from trilith._torch.registration import OPERATORS
from trilith.dialect import torch
from trilith.dialect.composite import tensor_size
from trilith.dialect.definition import Value
from trilith.dialect.families import family_modules
from trilith.dialect.fields import Length
from trilith.dialect.fields import Tensor as TensorSpec
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import FLOAT_TYPES
from trilith.dialect.structure import name_of
from trilith.dialect.torch import TensorType, literal, operands_of, type_of
from trilith.passes.raising import readers

_INT8 = 1  # in torch's numbering of dtypes
_PLACEHOLDER = TensorType((0,), "i1")  # of `_torch/functional.py`


def raise_call(call: Any, name: str) -> list[Any]:
    """Gives the ops that are no longer needed."""
    family_modules("trilith.{}")  # Each registers its ops.
    operator = next((each for each in OPERATORS.values() if each.name == name), None)
    if operator is None:
        raise ValueError("no kernel of trilith computes it")
    if len(call.operands) != len(operator.parameters):
        raise ValueError(f"found {len(call.operands)} operands, expected {len(operator.parameters)}")
    fields = _fields(operator, dict(zip(operator.parameters, call.operands, strict=True)))
    results = emit_call(name, fields)
    listed = not operator.updated and not all(map(torch.is_tensor, call.results))
    unpacking = readers(call.results[0]) if listed else []
    for reader in unpacking:
        if name_of(reader) != "torch.prim.ListUnpack":
            raise ValueError(f"found its results read by '{name_of(reader)}', expected 'torch.prim.ListUnpack'")
    for holder in unpacking if listed else [call]:
        wanted = list(holder.results)
        if operator.updated and len(wanted) == operator.result_count:
            wanted = list(compress(_in_declared_order(wanted, operator), operator.gives(fields)))
        if len(wanted) != len(results):
            advice = ", since updated tensors are results too: run the program's decompositions first"
            raise ValueError(
                f"found {len(holder.results)} results, expected {len(results)}{advice * bool(operator.updated)}"
            )
        for old, new in zip(wanted, results, strict=True):
            declared = _compatible(old, new)
            if readers(old):
                old.replace_all_uses_with(torch.to_torch(new, declared))
    return [call, *unpacking]


def _in_declared_order(results: list[Value], operator: Operator) -> list[Value]:
    """torch gives what a call has updated in the order of the parameters, also for those that it lacks."""
    positions = operator.updated_positions
    updated = dict(zip(sorted(positions), results[-len(positions) :], strict=True))
    return [*results[: -len(positions)], *map(updated.__getitem__, positions)]


def _compatible(declared: Value, built: Value) -> TensorType:
    found, expected = type_of(declared), torch.known_type(built)
    alike = found and found.element == expected.element and len(found.sizes) == len(expected.sizes)
    if found and alike and all(None in pair or len({*pair}) == 1 for pair in zip(found[0], expected[0], strict=True)):
        return found
    raise ValueError(f"found a result of type {declared.type}, expected {expected.torch}")


def _fields(operator: Operator, operands: dict[str, Value]) -> Fields:
    fields: Fields = {}
    for name, parameter in operator.parameters.items():
        operand = operands[name]
        if isinstance(parameter, Length) and isinstance(literal(operand), ir.Value):
            fields[name] = _length(operand)
        elif not isinstance(parameter, TensorSpec) and isinstance(literal(operand), ir.Value):
            raise TypeError(mismatch(name, f"a value of type {operand.type}", "a constant"))
        elif name in operator.updated and type_of(operand) == _PLACEHOLDER:
            fields[name] = None
        elif not isinstance(parameter, TensorSpec) or torch.is_literal(operand, None):
            fields[name] = accept(parameter, name, literal(operand))
        elif parameter.many:
            fields[name] = [_tensor(name, each, parameter) for each in operands_of(operand, "prim.ListConstruct")]
        else:
            if parameter.either_order and (stored := torch.transposed_matrix(operand)) is not None:
                operand, fields["transposed"] = stored, True
            fields[name] = _tensor(name, operand, parameter)
    return fields


def _tensor(name: str, value: Value, rule: TensorSpec) -> Value:
    found = type_of(value)
    if found is None or len(found.sizes) != len(rule.axes):
        raise TypeError(mismatch(name, value.type, f"a tensor of shape [{', '.join(rule.axis_names)}]"))
    for axis, size in zip(rule.axes, found.sizes, strict=True):
        if size is None and not axis.dynamic:
            raise ValueError(mismatch(name, f"a dynamic {axis.name} in {value.type}", "a static one"))
    return torch.to_builtin(value)


def _length(value: Value) -> Value:
    """A program takes nothing but tensors, so any other length travels as the size of one."""
    found = operands_of(value, "aten.size.int")
    source = type_of(found[0]) if found else None
    if source and source.element in FLOAT_TYPES and isinstance(axis := literal(found[1]), int):
        return tensor_size(torch.to_builtin(found[0]), axis % len(source.sizes))
    carrier = torch.create("aten.zeros", [[value], _INT8, None, None, None], TensorType((None,), "si8"))
    return tensor_size(torch.to_builtin(carrier), 0)
