"""Builds a graph's composite IR."""

from collections.abc import Mapping, Sequence
from typing import Any

from trilith._driver.graph import Detached, Field, Graph, Input, Output, Size
from trilith._runtime.arguments import torch_dtype
from trilith._torch.checks import ELEMENTS
from trilith._torch.tile_operator import TILE_OPERATORS, result_types
from trilith.dialect import user
from trilith.dialect.composite import size_of, tensor_size, tensor_type
from trilith.dialect.context import mlir_context
from trilith.dialect.declared import build_call, overwritten
from trilith.dialect.definition import Value
from trilith.dialect.donation import donate
from trilith.dialect.function import body_of, function_of, name_arguments, new_function, retype
from trilith.dialect.grad import Detach
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import scalar
from trilith.dialect.spec import DECLARATIONS
from trilith.dialect.strides import mark_strided
from trilith.dialect.structure import producer


def emit(graph: Graph) -> str:
    with mlir_context():
        types = [_tensor_type(each.dtype, each.sizes) for each in graph.arguments]
        module = new_function(types, name=graph.name)
        name_arguments(function_of(module), (each.name for each in graph.arguments))
        block = body_of(module)
        for value, argument in zip(block.arguments, graph.arguments, strict=True):
            if argument.free:
                mark_strided(value, argument.free, argument.aligned)
        with ir.InsertionPoint(block):
            ir.Operation.create("func.return", operands=_emit_calls(graph, list(block.arguments)))
        retype(module)
        return str(module.get_asm(enable_debug_info=True))


def emit_call(name: str, arguments: Mapping[str, Any]) -> list[Value]:
    """The IR for one call of a torch op, which gives what the call gives."""
    if name not in TILE_OPERATORS:
        return build_call(DECLARATIONS[name], arguments)
    program, tensors = TILE_OPERATORS[name].program, list(arguments.values())
    shapes = [[size_of(each, axis) for axis in range(each.type.rank)] for each in tensors]
    results = [_tensor_type(*each) for each in result_types(program._plan, shapes)]
    for number in program._updates:
        results.append(tensors[number].type)
        if producer(tensors[number]) is None:
            donate(tensors[number])
    return list(user.Call(tensors, program.ir("tile"), tuple(program._updates), results).results)


def _tensor_type(dtype: str, sizes: Sequence[int | None]) -> ir.Type:
    return tensor_type(sizes, scalar(ELEMENTS[torch_dtype(dtype)]))


def _emit_calls(graph: Graph, inputs: list[Value]) -> list[Value]:
    results: list[Sequence[Value]] = []
    updates: dict[Value, Value] = {}

    def newest(value: Value) -> Value:
        """To Python an update changes a tensor; in the IR it gives a new value, which later ops take."""
        return newest(updates[value]) if value in updates else value

    def resolve(field: Field | None) -> Any:
        match field:
            case Input(number):
                return newest(inputs[number])
            case Output(call, number):
                return newest(results[call][number])
            case Detached(of):
                return Detach(source := resolve(of), source.type).result
            case Size(of, axis):
                return tensor_size(resolve(of), axis)
            case tuple():
                return [resolve(element) for element in field]
        return field

    for call in graph.calls:
        results.append(emit_call(call.operator, {name: resolve(field) for name, field in call.fields}))
        updates.update({old: new for new in results[-1] if (old := overwritten(new)) is not None})
    return [resolve(result) for result in graph.results]
