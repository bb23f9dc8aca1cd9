"""Running one composite op that has no public function of its own."""

from trilith._runtime import program_from_ir
from trilith.dialect.composite import index_constant, tensor_type
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.scalars import scalar

_ELEMENTS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int32": "i32", "int64": "i64"}


def run_op(backend, kind, tensors, results, name="main", **attributes):
    """`results` has for each a tensor of its type, or the name of such an operand. Gives CPU tensors."""
    tensors = {field: tensor for field, tensor in tensors.items() if tensor is not None}
    packed = any(field.startswith("cu_") for field in tensors)

    def type_of(tensor):
        sizes = [None] if tensor.dim() == 1 else [1 if packed else None, None, *tensor.shape[2:]]
        return tensor_type(sizes, scalar(_ELEMENTS[str(tensor.dtype).removeprefix("torch.")]))

    with mlir_context(), ir.Location.unknown():
        module, func = ir.Module.create(), upstream("func")
        types = {field: type_of(tensor) for field, tensor in tensors.items()}
        given = {field: types[like] if isinstance(like, str) else type_of(like) for field, like in results.items()}
        with ir.InsertionPoint(module.body):
            block = func.FuncOp(name, (list(types.values()), list(given.values()))).add_entry_block()
        with ir.InsertionPoint(block):
            if "key_length" in attributes:
                attributes["key_length"] = index_constant(attributes["key_length"])
            func.ReturnOp(list(kind(**dict(zip(types, block.arguments, strict=True)), **given, **attributes).results))
        source = str(module)
    found = backend.run(program_from_ir(source, backend.target), *tensors.values())
    return [each.cpu() for each in found] if isinstance(found, tuple) else found.cpu()
