"""Builds a graph's composite IR."""

from collections.abc import Callable
from typing import Any

from trilith._frontend.graph import Argument, Field, Graph, Input, Output, Size
from trilith.dialect import dspark, nsa
from trilith.dialect.composite import index_constant, tensor_size, tensor_type
from trilith.dialect.context import mlir_context
from trilith.dialect.definition import Op, Value
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.scalars import scalar

_ELEMENTS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int32": "i32", "int64": "i64"}


def emit(graph: Graph) -> str:
    with mlir_context(), ir.Location.name(graph.name):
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
    ops: list[Op] = []

    def resolve(field: Field) -> Any:
        match field:
            case Input(number):
                return inputs[number]
            case Output(call, number):
                return ops[call].results[number]
            case Size(of, axis):
                return tensor_size(resolve(of), axis)
            case tuple():
                return [resolve(element) for element in field]
        return field

    for call in graph.calls:
        ops.append(_BUILDERS[call.operator](**{name: resolve(field) for name, field in call.fields}))
    return [resolve(result) for result in graph.results]


def _length(key_length: Value | int) -> Value:
    return index_constant(key_length) if isinstance(key_length, int) else key_length


def _live_slots(block_indices: Value, slots: int | None) -> int:
    length: int = block_indices.type.shape[3]
    return length if slots is None else min(slots, length)


def _scoring(
    q: Value, scale: float | None = None, cu_seqlens: Value = None, cu_seqlens_k: Value = None, **rest: Any
) -> dict[str, Any]:
    """Fills in the defaults that the ops on queries and keys share."""
    return rest | {
        "scale": q.type.shape[3] ** -0.5 if scale is None else scale,
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_k": cu_seqlens if cu_seqlens_k is None else cu_seqlens_k,
    }


def _attention(q: Value, k: Value, v: Value, slots: int, window_size: int, **rest: Any) -> Op:
    results = {"output": nsa.output_type(q, v), "indices": nsa.indices_type(q, k, slots)}
    return nsa.Attention(q, k, v, slots=slots, window=window_size, **results, **_scoring(q, **rest))


def _attention_with_indices(block_indices: Value, slots: int | None = None, **rest: Any) -> Op:
    return _attention(block_indices=block_indices, slots=_live_slots(block_indices, slots), **rest)


def _compress(x: Value, block_size: int, cu_seqlens: Value | None = None) -> Op:
    return nsa.Compress(x, cu_seqlens, block_size, nsa.pooled_type(x, cu_seqlens, block_size))


def _branch(kind: type[nsa.Branch], q: Value, k: Value, v: Value, **rest: Any) -> Op:
    output = nsa.output_type(q, v)
    return kind(q, k, v, output=output, lse=nsa.lse_type(q), attention=output, **_scoring(q, **rest))


def _compressed_attention(key_length: Value | int, **rest: Any) -> Op:
    return _branch(nsa.CompressedAttention, key_length=_length(key_length), stride=rest["block_size"], **rest)


def _select_blocks(q: Value, k: Value, key_length: Value | int, slots: int, **rest: Any) -> Op:
    result = nsa.indices_type(q, k, slots)
    entries = dict.fromkeys(("entry_length", "stride"), rest["block_size"])
    return nsa.SelectBlocks(q, k, key_length=_length(key_length), result=result, **entries, **_scoring(q, **rest))


def _selected_attention(block_indices: Value, slots: int | None = None, **rest: Any) -> Op:
    return _branch(nsa.SelectedAttention, block_indices=block_indices, slots=_live_slots(block_indices, slots), **rest)


def _window_attention(window_size: int, **rest: Any) -> Op:
    return _branch(nsa.WindowAttention, window=window_size, **rest)


def _gated_combine(branches: list[Value], gates: list[Value]) -> Op:
    return nsa.GatedCombine(branches, gates, branches[0].type)


def _markov_logits(base_logits: Value, projection_t: Value, transposed: bool = False, **rest: Any) -> Op:
    result = base_logits.type
    return dspark.MarkovLogits(base_logits, projection=projection_t, vocabulary_major=transposed, result=result, **rest)


_BUILDERS: dict[str, Callable[..., Op]] = {
    "nsa_attention": _attention,
    "nsa_attention_with_indices": _attention_with_indices,
    "nsa_compress": _compress,
    "nsa_compressed_attention": _compressed_attention,
    "nsa_select_blocks": _select_blocks,
    "nsa_selected_attention": _selected_attention,
    "nsa_window_attention": _window_attention,
    "nsa_gated_combine": _gated_combine,
    "markov_logits": _markov_logits,
}
