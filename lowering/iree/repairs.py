"""Rewrites of ordinary ops that torch-mlir would lower to something other than what PyTorch computes."""

import math
import re

from trilith.dialect import torch
from trilith.dialect.composite import tensor_size
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import MMA_TYPES
from trilith.dialect.structure import emit, name_of, producer, walk
from trilith.dialect.torch import known_type, operands_of, type_of
from trilith.language.arithmetic import Expr, lift, maximum

_DTYPE_NUMBERS = {"f16": 5, "f32": 6, "bf16": 15}  # torch's
_TYPED_SUMS = ("sum", "mean", "cumsum", "softmax", "log_softmax", "linalg_vector_norm")  # The last operand is a dtype.
_SUMS = (*_TYPED_SUMS, "var", "std", "var_mean", "_softmax", "_log_softmax", "logsumexp", "rms_norm", "layer_norm")
_POOLS = re.compile(r"(_?adaptive_)?avg_pool\dd")
_PUTS = ("index_put", "_index_put_impl", "_unsafe_index_put")  # Their second operand lists an index for each axis.
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce")  # Their second and third are an axis and its index.


def widen_sums(module: ir.Operation) -> None:
    """PyTorch sums half-precision numbers in float32, and torch-mlir in their own type."""
    for op in list(walk(module)):
        name = _aten_name(op)
        if name not in _SUMS and not _POOLS.fullmatch(name):
            continue
        types = [type_of(each) for each in (op.operands[0], *op.results)]
        if {each and each.element for each in types} not in [{half} for half in MMA_TYPES]:
            continue
        with ir.InsertionPoint(op), op.location:
            operands = [_converted(each, "f32") if type_of(each) else each for each in op.operands]
            if name in _TYPED_SUMS:
                operands[-1] = torch.constant(None)
            wide = emit(name_of(op), operands, [known_type(each)._replace(element="f32").torch for each in op.results])
            for old, new in zip(op.results, wide.results, strict=True):
                old.replace_all_uses_with(_converted(new, known_type(old).element))
        op.operation.erase()


def wrap_scattered_indices(module: ir.Operation) -> None:
    """torch-mlir's scatters would write outside the tensor for an index that is negative, too large or missing."""
    for op in list(walk(module)):
        name = _aten_name(op)
        if name not in (*_PUTS, *_SCATTERS):
            continue
        with ir.InsertionPoint(op), op.location:
            if name in _SCATTERS:
                if isinstance(axis := torch.literal(op.operands[1]), int) and (tensor := type_of(op.operands[0])):
                    op.operands[1] = torch.constant(axis % max(len(tensor.sizes), 1))  # A negative one crashes it.
                op.operands[2] = _wrapped(op.operands[2], op.operands[0], op.operands[1])
            else:
                indices = enumerate(operands_of(op.operands[1], "prim.ListConstruct"))
                wrapped = [_wrapped(index, op.operands[0], axis) for axis, index in indices]
                op.operands[1] = emit("torch.prim.ListConstruct", wrapped, [op.operands[1].type]).result


def _wrapped(index: Value, tensor: Value, axis: Value | int) -> Value:
    if (type_ := type_of(index)) is None:  # The axis is taken whole.
        return index
    message = ir.StringAttr.get("an indexed write needs an index and a tensor that are not empty")
    for each in index, tensor:
        filled = torch.create("aten.gt.int", [torch.create("aten.numel", [each], "!torch.int"), 0], "!torch.bool")
        emit("torch.runtime.assert", [filled], [], message=message)
    return torch.create(
        "aten.remainder.Scalar", [index, torch.create("aten.size.int", [tensor, axis], "!torch.int")], type_
    )


def match_scattered_counts(module: ir.Operation) -> None:
    """Nothing checks that a scatter has as many indices as values, and IREE wants both counts static or neither."""
    for op in [op for op in walk(module) if name_of(op) == "tm_tensor.scatter"]:
        values, indices = op.operands[:2]
        if (cast := producer(values)) is not None and name_of(cast) == "tensor.cast":
            values = op.operands[0] = cast.operands[0]
        with ir.InsertionPoint(op), op.location:
            equal = Expr(tensor_size(values, 0)) == Expr(tensor_size(indices, 0))
            emit("cf.assert", [equal.value], [], msg=ir.StringAttr.get("an indexed write needs a value for each index"))
            if indices.type.is_dynamic_dim(0):
                like = ir.RankedTensorType.get([values.type.shape[0], indices.type.shape[1]], indices.type.element_type)
                op.operands[1] = emit("tensor.cast", [indices], [like]).result


def _aten_name(op: ir.Operation) -> str:
    """Without its overload."""
    return name_of(op).removeprefix("torch.aten.").partition(".")[0]


def _converted(value: Value, element: str) -> Value:
    result = known_type(value)._replace(element=element)
    return torch.create("prims.convert_element_type", [value, _DTYPE_NUMBERS[element]], result)


def lower_dynamic_views(module: ir.Operation) -> None:
    """torch-mlir guesses which dynamic sizes correspond, and takes [?, ?, 64] -> [?, 64] for [?, 1, 64] -> [?, 64]."""
    for op in [op for op in walk(module) if name_of(op) == "torch.aten.view"]:
        source, result = type_of(op.operands[0]), type_of(op.result)
        stated = operands_of(op.operands[1], "prim.ListConstruct")
        if source and result and stated and None in (*source.sizes, *result.sizes):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(_reshaped(op.operands[0], stated, result))
            op.operation.erase()


def _reshaped(value: Value, stated: list[Value], result: torch.TensorType) -> Value:
    index, tensor = ir.IndexType.get(), torch.to_builtin(value)
    one = lift(1, index)
    count = math.prod((Expr(tensor_size(tensor, axis)) for axis in range(tensor.type.rank)), start=one)
    given = list(map(_index, stated, result.sizes))
    known = math.prod((each for each in given if each is not None), start=one)
    sizes = [count // maximum(known, 1) if each is None else each for each in given]
    message = ir.StringAttr.get("a view must have as many elements as its tensor")
    emit("cf.assert", [(math.prod(sizes, start=one) == count).value], [], msg=message)
    shape = emit("tensor.from_elements", [each.value for each in sizes], [ir.RankedTensorType.get([len(sizes)], index)])
    reshaped = emit("tensor.reshape", [tensor, shape.result], [result.builtin]).result
    return emit("torch_c.from_builtin_tensor", [reshaped], [result.torch]).result


def _index(size: Value, static: int | None) -> Expr | None:
    """None for the size that is left to be inferred."""
    if static is not None:
        return lift(static, ir.IndexType.get())
    if torch.is_literal(size, -1):
        return None
    wide = emit("torch_c.to_i64", [size], [ir.IntegerType.get_signless(64)]).result
    return Expr(emit("arith.index_cast", [wide], [ir.IndexType.get()]).result)
