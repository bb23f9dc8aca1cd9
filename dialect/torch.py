"""Reading and writing torch-mlir's dialect, and crossing between its tensors and the builtin ones of composite ops."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.errors import CompileError
from trilith.dialect.function import functions_of
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import diagnostic_at
from trilith.dialect.structure import emit, name_of, producer

DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "i1": "bool", "ui8": "uint8"}
DTYPES |= {"si8": "int8", "si16": "int16", "si32": "int32", "si64": "int64"}  # torch's names, by the IR's
DTYPES |= {"ui16": "uint16", "ui32": "uint32", "ui64": "uint64", "f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}
DTYPES |= {"complex<f32>": "complex64", "complex<f64>": "complex128", "f8E4M3FNUZ": "float8_e4m3fnuz"}

# These may change a tensor's type, and leave its memory as it is.
_CASTS = {"torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor", "torch.tensor_static_info_cast"}
_CASTS |= {"torch.aten.alias"}

_TENSOR = re.compile(r"!torch\.v?tensor<\[([\d?,]*)\],(\w+|complex<\w+>)>")


class TensorType(NamedTuple):
    """The bindings cannot look into torch's types, so these go by their text."""

    sizes: tuple[int | None, ...]  # None is dynamic
    element: str

    @property
    def torch(self) -> ir.Type:
        sizes = ",".join("?" if size is None else str(size) for size in self.sizes)
        return ir.Type.parse(f"!torch.vtensor<[{sizes}],{self.element}>")

    @property
    def builtin(self) -> ir.Type:
        return tensor_type(self.sizes, ir.Type.parse(self.element.lstrip("su")))


def type_of(value: Value) -> TensorType | None:
    """Of a torch or builtin tensor whose rank and elements are known; None for any other value."""
    type_ = value.type
    if isinstance(type_, ir.RankedTensorType):
        sizes = tuple(None if type_.is_dynamic_dim(axis) else size for axis, size in enumerate(type_.shape))
        element = str(type_.element_type)
        return TensorType(sizes, f"s{element}" if f"s{element}" in DTYPES else element)
    if found := _TENSOR.fullmatch(str(type_)):
        return TensorType(tuple(None if size == "?" else int(size) for size in found[1].split(",") if size), found[2])
    return None


def dtype_of(name: str, value: Value) -> str:
    """torch's name for it, of a tensor that a program or one of its parts takes or gives."""
    found = type_of(value)
    if found is None or found.element not in DTYPES:
        expected = f"a tensor of known rank that holds {', '.join(DTYPES)}"
        raise CompileError(diagnostic_at(value.location, f"{name}: found {value.type}, expected {expected}"))
    return DTYPES[found.element]


def full_name(op: Any) -> str:
    """A `torch.operator` goes by that of the op which it calls."""
    return str(op.attributes["name"].value) if name_of(op) == "torch.operator" else name_of(op)


def is_tensor(value: Value) -> bool:
    return str(value.type).startswith(("!torch.vtensor", "!torch.tensor", "tensor<"))


def uses_torch(module: ir.Operation) -> bool:
    """Whether a function of the module takes or gives one of torch's types."""
    return any("!torch." in str(function.attributes["function_type"]) for function in functions_of(module))


def operands_of(value: Value, *names: str) -> list[Value]:
    """Those of the op that gives `value`, if it is `torch.<name>` for one of the names; otherwise an empty list."""
    op = producer(value)
    return list(op.operands) if op is not None and name_of(op).removeprefix("torch.") in names else []


def literal(value: Value) -> Any:
    """A constant as Python's None, bool, number, string or list. What is not constant stays a value."""
    op = producer(value)
    name = "" if op is None else name_of(op)
    if name == "torch.constant.none":
        return None
    if name.startswith("torch.constant."):
        return op.attributes["value"].value
    if name == "torch.prim.ListConstruct":
        return [literal(each) for each in op.operands]
    if name == "torch.aten.Int.bool" and isinstance(flag := literal(op.operands[0]), bool):
        return int(flag)
    return value


def is_literal(value: Value, *choices: object) -> bool:
    found = literal(value)
    constant = not any(isinstance(each, ir.Value) for each in (found if isinstance(found, list) else [found]))
    return constant and found in choices


def constant(value: bool | float | Sequence[Any] | None) -> Value:
    """A list may also hold `!torch.int` values."""
    if isinstance(value, ir.Value):
        return value
    if value is None:
        return create("constant.none", [], "!torch.none")
    if isinstance(value, bool):
        return create("constant.bool", [], "!torch.bool", value=ir.BoolAttr.get(value))
    if isinstance(value, int):
        return create(
            "constant.int", [], "!torch.int", value=ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        )
    if isinstance(value, float):
        return create("constant.float", [], "!torch.float", value=ir.FloatAttr.get_f64(value))
    return create("prim.ListConstruct", value, "!torch.list<int>")


def create(name: str, operands: Sequence[Any], result: TensorType | str, **attributes: Any) -> Value:
    """The result of a new `torch.<name>`. Operands may be Python constants."""
    type_ = ir.Type.parse(result) if isinstance(result, str) else result.torch
    return emit(f"torch.{name}", [constant(each) for each in operands], [type_], **attributes).result


def known_type(value: Value) -> TensorType:
    found = type_of(value)
    assert found is not None
    return found


def permute(value: Value, order: Sequence[int]) -> Value:
    sizes, element = known_type(value)
    return create("aten.permute", [value, order], TensorType(tuple(sizes[axis] for axis in order), element))


def transposed_matrix(value: Value) -> Value | None:
    """The matrix of which `value` is the transpose."""
    if (found := operands_of(value, "aten.permute")) and is_literal(found[1], [1, 0]):
        return found[0]
    if (found := operands_of(value, "aten.transpose.int")) and is_literal(found[1], 0, -2):
        return found[0] if is_literal(found[2], 1, -1) else None
    return next(iter(operands_of(value, "aten.t", "aten.numpy_T")), None)


def to_builtin(value: Value) -> Value:
    return emit("torch_c.to_builtin_tensor", [value], [known_type(value).builtin]).result


def to_torch(value: Value, like: TensorType | None = None) -> Value:
    """A composite op may know more or less of its result's sizes than the type that torch gave it, `like`."""
    own = known_type(value)
    cast = emit("torch_c.from_builtin_tensor", [value], [own.torch]).result
    return cast if like is None or like == own else create("tensor_static_info_cast", [cast], like)


def uncast(value: Value) -> Value:
    """The value that first held this memory."""
    while (op := producer(value)) is not None and name_of(op) in _CASTS:
        value = op.operands[0]
    return value
