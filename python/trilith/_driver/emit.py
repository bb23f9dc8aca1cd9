"""Builds a graph's composite IR."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trilith._driver.graph import Argument, Detached, Field, Graph, Input, Output, Size
from trilith.dialect import nsa
from trilith.dialect.composite import index_constant, tensor_size, tensor_type
from trilith.dialect.context import mlir_context
from trilith.dialect.declared import build_call, overwritten
from trilith.dialect.definition import Op, Value
from trilith.dialect.grad import Detach
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.scalars import scalar
from trilith.dialect.spec import DECLARATIONS
from trilith.nsa import _emit_decoding as emit_decoding
from trilith.nsa import _recipes as recipes
from trilith.nsa._reference.views import entry_shape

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
        results.append(apply(call.operator, **{name: resolve(field) for name, field in call.fields}))
        updates.update({old: new for new in results[-1] if (old := overwritten(new)) is not None})
    return [resolve(result) for result in graph.results]


def apply(name: str, /, **fields: Any) -> Sequence[Value]:
    if name in DECLARATIONS:
        return build_call(DECLARATIONS[name], fields)
    built = _BUILDERS[name](**recipes.present(fields))
    return built if isinstance(built, list) else list(built.results)


def _follow(recipe: recipes.Recipe, /, **given: Any) -> list[Value]:
    return recipe.run(apply, given)


def _training_backward(**given: Any) -> list[Value]:
    """`indices` are the lists that the forward pass chose, so no kernel has to look for repeats in them."""

    def vouch(name: str, /, **fields: Any) -> Sequence[Value]:
        results = apply(name, **fields)
        if "block_indices" in fields and "indices" in given:
            results[0].owner.attributes[nsa.DISTINCT] = ir.UnitAttr.get()
        return results

    return recipes.TRAINING_BACKWARD.run(vouch, given)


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


def _attention(
    q: Value, k: Value, v: Value, slots: int, window_size: int, straight_through: bool = False, **rest: Any
) -> Op:
    """The estimator changes nothing but gradients."""
    results = {"output": nsa.output_type(q, v), "indices": nsa.indices_type(q, k, slots)}
    return nsa.Attention(q, k, v, slots=slots, window=window_size, **results, **_scoring(q, **rest))


def _attention_with_indices(block_indices: Value, slots: int | None = None, **rest: Any) -> Op:
    return _attention(block_indices=block_indices, slots=_live_slots(block_indices, slots), **rest)


def _compress(x: Value, block_size: int, cu_seqlens: Value | None = None) -> Op:
    return nsa.Compress(x, cu_seqlens, block_size, nsa.pooled_type(x, cu_seqlens, block_size))


def _compress_backward(x: Value, **rest: Any) -> Op:
    return nsa.CompressBackward(x, result=x.type, **rest)


def _branch(kind: type[Op], q: Value, k: Value, v: Value, **rest: Any) -> Op:
    """A branch's op, or its backward op."""
    if issubclass(kind, nsa.BranchBackward):
        results = {"dq": q.type, "dk": k.type, "dv": v.type, "d_gate": rest.get("gate", rest["lse"]).type}
        return kind(q, k, v, **results, **_scoring(q, **rest))
    output = nsa.output_type(q, v)
    return kind(q, k, v, output=output, lse=nsa.lse_type(q), attention=output, **_scoring(q, **rest))


def _entries(
    key_length: Value | int, entry_length: int | None = None, stride: int | None = None, **rest: Any
) -> dict[str, Any]:
    """Fills in the defaults that the ops on compressed keys share."""
    entry_length, stride = entry_shape(rest["block_size"], entry_length, stride)
    return rest | {"key_length": _length(key_length), "entry_length": entry_length, "stride": stride}


def _compressed_attention(kind: type[Op], **rest: Any) -> Op:
    fields = _entries(**rest)
    fields["block_size"] = fields.pop("entry_length")  # Its entries are the only blocks that this op knows.
    return _branch(kind, **fields)


def _select_blocks(q: Value, k: Value, slots: int, **rest: Any) -> Op:
    return nsa.SelectBlocks(q, k, result=nsa.indices_type(q, k, slots), **_scoring(q, **_entries(**rest)))


def _selected_attention(kind: type[Op], block_indices: Value, slots: int | None = None, **rest: Any) -> Op:
    return _branch(kind, block_indices=block_indices, slots=_live_slots(block_indices, slots), **rest)


def _window_attention(kind: type[Op], window_size: int, **rest: Any) -> Op:
    return _branch(kind, window=window_size, **rest)


def _gated_combine(branches: list[Value], gates: list[Value]) -> Op:
    return nsa.GatedCombine(branches, gates, branches[0].type)


def _gate_backward(branch: Value, gate: Value, d_output: Value) -> Op:
    return nsa.GateBackward(branch, gate, d_output, branch.type, gate.type)


def _block_weights_backward(q: Value, block_indices: Value, **rest: Any) -> Op:
    d_weights = nsa.weights_type(block_indices)
    return nsa.BlockWeightsBackward(q, block_indices=block_indices, d_weights=d_weights, **_scoring(q, **rest))


def _importance_backward(q: Value, k: Value, lse: Value, **rest: Any) -> Op:
    return nsa.ImportanceBackward(q, k, lse, dq=q.type, dk=k.type, d_lse=lse.type, **_scoring(q, **_entries(**rest)))


_BUILDERS: dict[str, Callable[..., Op | list[Value]]] = {
    "length": lambda tokens: [tensor_size(tokens, 1)],
    "nsa_attention": _attention,
    "nsa_attention_with_indices": _attention_with_indices,
    "nsa_compress": _compress,
    "nsa_compressed_attention": partial(_compressed_attention, nsa.CompressedAttention),
    "nsa_select_blocks": _select_blocks,
    "nsa_selected_attention": partial(_selected_attention, nsa.SelectedAttention),
    "nsa_window_attention": partial(_window_attention, nsa.WindowAttention),
    "nsa_gated_combine": _gated_combine,
    "nsa_compress_backward": _compress_backward,
    "nsa_compressed_attention_backward": partial(_compressed_attention, nsa.CompressedBackward),
    "nsa_selected_attention_backward": partial(_selected_attention, nsa.SelectedBackward),
    "nsa_window_attention_backward": partial(_window_attention, nsa.WindowBackward),
    "nsa_gate_backward": _gate_backward,
    "nsa_block_weights_backward": _block_weights_backward,
    "nsa_importance_backward": _importance_backward,
    "nsa_gated_combine_backward": partial(_follow, recipes.COMBINE_BACKWARD),
    "nsa_general_attention": partial(_follow, recipes.GENERAL),
    "nsa_training_forward": partial(_follow, recipes.TRAINING_FORWARD),
    "nsa_training_backward": _training_backward,
    **emit_decoding.BUILDERS,
}
