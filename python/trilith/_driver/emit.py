"""Builds a graph's composite IR."""

from collections.abc import Sequence
from typing import Any

from trilith._driver.graph import Argument, Detached, Field, Graph, Input, Output, Size
from trilith.dialect.composite import tensor_size, tensor_type
from trilith.dialect.context import mlir_context
from trilith.dialect.declared import build_call, overwritten
from trilith.dialect.definition import Value
from trilith.dialect.grad import Detach
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.scalars import scalar
from trilith.dialect.spec import DECLARATIONS

_ELEMENTS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int32": "i32", "int64": "i64"}


def emit(graph: Graph) -> str:
    with mlir_context():
        func = upstream("func")
        module = ir.Module.create()
        inputs = [_argument_type(argument) for argument in graph.arguments]
        with ir.InsertionPoint(module.body):
            function = func.FuncOp(graph.name, (inputs, []))
        names = [{"trilith.name": ir.StringAttr.get(argument.name)} for argument in graph.arguments]
        function.arg_attrs = [ir.DictAttr.get(name) for name in names]
        block = function.add_entry_block()
        with ir.InsertionPoint(block):
            results = _emit_calls(graph, list(block.arguments))
            func.ReturnOp(results)
        signature = ir.FunctionType.get(inputs, [result.type for result in results])
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        return str(module.operation.get_asm(enable_debug_info=True))


def _argument_type(argument: Argument) -> ir.Type:
    return tensor_type(argument.sizes, scalar(_ELEMENTS[argument.dtype]))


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
        results.append(build_call(DECLARATIONS[call.operator], {name: resolve(field) for name, field in call.fields}))
        updates.update({old: new for new in results[-1] if (old := overwritten(new)) is not None})
    return [resolve(result) for result in graph.results]
