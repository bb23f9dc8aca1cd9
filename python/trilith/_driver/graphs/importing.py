"""From a functional ExportedProgram to torch-mlir's IR, in which the weights are arguments that follow the caller's.

torch-mlir's own importer copies the weights, and takes only some of the arithmetic on sizes.
"""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch as pytorch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec, OutputKind
from torch.fx import Node

from trilith._driver.graphs.calls import dtype_number
from trilith.dialect import torch
from trilith.dialect.definition import Value
from trilith.dialect.errors import CompileError
from trilith.dialect.function import body_of, function_of, name_arguments, new_function, retype
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import diagnostic_at
from trilith.dialect.structure import emit

_aten = pytorch.ops.aten
_PLACE = re.compile(r'File "([^"]+)", line (\d+),')
_ELEMENTS = {getattr(pytorch, name): element for element, name in torch.DTYPES.items()}
_SCALARS = {int: "int", float: "float", bool: "bool", complex: "number", type(None): "none"}
_SCALARS |= {pytorch.SymInt: "int", pytorch.SymFloat: "float", pytorch.SymBool: "bool"}
_NUMBERS = {"!torch.int": "si64", "!torch.float": "f32", "!torch.bool": "i1", "!torch.number": "complex<f32>"}
_FORMATS = pytorch.contiguous_format, pytorch.preserve_format, pytorch.channels_last, pytorch.channels_last_3d
_NUMBERED = {pytorch.strided: 0} | {each: number for number, each in enumerate(_FORMATS)}
# Python's functions of numbers, where TorchScript's is not aten.<name>.<the operands' type>.
_ARITHMETIC = {"truediv": "aten.div.{}", "mod": "aten.remainder.{}", "and": "aten.__and__.{}", "or": "aten.__or__.{}"}
_ARITHMETIC |= {name: f"prim.{name}.{{}}" for name in ("max", "min", "abs")} | {"not": "aten.__not__"}
_ARITHMETIC |= {"float": "aten.Float.Scalar", "int": "aten.Int.Scalar", "trunc": "aten.Int.Scalar"}
_RENAMED = {_aten.sym_size.int: "aten.size.int", _aten.sym_numel.default: "aten.numel"}
_WITH_NUMBER = {getattr(_aten, name).Tensor: getattr(_aten, name).Scalar for name in ("add", "sub", "mul", "div")}
_NOTES = (_aten._assert_tensor_metadata, _aten.sym_constrain_range, _aten.sym_constrain_range_for_size)
_ON_STRIDES = (_aten.as_strided, _aten.as_strided_copy, _aten.as_strided_scatter, _aten.sym_stride)


def import_program(exported: ExportedProgram, inputs: Sequence[InputSpec], names: list[str]) -> ir.Operation:
    """Inside `mlir_context()`. The function takes these of the inputs, and any other must be a constant."""
    placeholders = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    positions = {spec.target or spec.arg.name: number for number, spec in enumerate(inputs)}
    outputs = exported.graph_signature.output_specs
    updated = {positions[str(spec.target)] for spec in outputs if spec.kind != OutputKind.USER_OUTPUT}
    types = [_type(placeholders[spec.arg.name].meta["val"]) for spec in inputs]
    mutable = [ir.Type.parse(str(each).replace("vtensor", "tensor")) for each in types]
    with ir.Location.unknown():
        module = new_function([mutable[n] if n in updated else each for n, each in enumerate(types)])
    function, block = function_of(module), body_of(module)
    function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
    name_arguments(function, names)
    importer = _Importer()
    with ir.InsertionPoint(block), ir.Location.unknown():
        for number, (spec, value) in enumerate(zip(inputs, block.arguments, strict=True)):
            read = emit("torch.copy.to_vtensor", [value], [types[number]]).result if number in updated else value
            importer.values[placeholders[spec.arg.name]] = read
        for node in exported.graph.nodes:
            importer.add(node)
        results = []
        for spec, each in zip(outputs, exported.graph.output_node().args[0], strict=True):
            value = importer.operand(each)
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(value)
            else:
                emit("torch.overwrite.tensor.contents", [value, block.arguments[positions[str(spec.target)]]], [])
        emit("func.return", results, [])
    retype(module)
    return module


class _Importer:
    def __init__(self) -> None:
        self.values: dict[Node, Any] = {}  # a value, or a list of them

    def add(self, node: Node) -> None:
        if node.op != "call_function" or getattr(node.target, "overloadpacket", None) in _NOTES:
            return
        places = _PLACE.findall(node.stack_trace or "")
        with ir.Location.file(places[-1][0], int(places[-1][1]), 0) if places else ir.Location.unknown() as location:
            try:
                self.values[node] = self._build(node)
            except TypeError as error:
                message = f"'{node.target}' cannot be part of a program: {error}"
                raise CompileError(diagnostic_at(location, message)) from None

    def operand(self, argument: Any, expected: str = "") -> Value:
        """`expected` is the type that the op's schema gives it."""
        expected = re.sub(r"^Optional\[(.*)\]$", r"\1", expected)
        if isinstance(argument, list | tuple):
            inner = expected.removeprefix("List[").removesuffix("]")
            element = inner.replace("Tensor", "vtensor").replace("Optional[", "optional<").replace("]", ">")
            items = [self.operand(each, inner) for each in argument]
            return torch.create("prim.ListConstruct", items, f"!torch.list<{element}>")
        if isinstance(argument, Node):
            value = self.values[argument] if argument in self.values else self.operand(argument.meta.get("val"))
        else:
            value = _constant(float(argument) if expected == "float" and isinstance(argument, int) else argument)
        if expected == "Tensor" and (number := _NUMBERS.get(str(value.type))):
            return _create("prim.NumToTensor.Scalar", [value], [torch.TensorType((), number).torch])[0]
        if expected in ("int", "number") and isinstance(argument, bool):
            return torch.create("aten.Int.bool", [value], "!torch.int")
        return value

    def _build(self, node: Node) -> Any:
        target: Any = node.target
        given: Any = node.args
        traced = _traced(node)
        if target is operator.getitem:
            return self.values[given[0]][given[1]]
        if target is pytorch.ops.higher_order.auto_functionalized:  # The op's result, and then what it updated.
            nothing = [] if given[0]._schema.returns else [None]
            return [*nothing, *self._call(given[0], (), node.kwargs, traced[len(nothing) :])]
        if not isinstance(target, OpOverload):
            if type(traced) not in _SCALARS or traced is None:
                raise TypeError("it is neither an op on tensors nor arithmetic on their sizes")
            return self._arithmetic(target.__name__.strip("_").removeprefix("sym_"), given, traced)
        if target is _aten.slice.Tensor and tuple(given[2:]) == (0, 2**63 - 1):
            return self.values[given[0]]
        if target is _aten.slice_scatter.default and tuple(given[3:]) == (0, 2**63 - 1):
            return self.values[given[1]]
        if target is _aten._to_copy.default and (plain := self._conversion(node)):
            return plain
        if target.overloadpacket in _ON_STRIDES and given[0].meta["val"].is_contiguous():
            contiguous = _create("aten.is_contiguous", [self.operand(given[0])], [_type(True)])
            message = ir.StringAttr.get(f"the program was traced for a contiguous operand of {target}")
            emit("torch.runtime.assert", contiguous, [], message=message)
        if target in _WITH_NUMBER and not isinstance(_traced(given[1]), Tensor):
            target = _WITH_NUMBER[target]
        if len(target._schema.returns) != 1:
            return self._call(target, given, node.kwargs, traced or ())
        [result] = self._call(target, given, node.kwargs, [traced])
        return (
            _create("prim.ListUnpack", [result], list(map(_type, traced)))
            if isinstance(traced, list | tuple)
            else result
        )

    def _call(self, op: Any, given: Sequence[Any], keywords: Any, results: Sequence[Any]) -> list[Value]:
        parameters = op._schema.arguments
        arguments = [*given, *(keywords.get(each.name, each.default_value) for each in parameters[len(given) :])]
        operands = [self.operand(value, str(each.type)) for value, each in zip(arguments, parameters, strict=True)]
        return _create(_RENAMED.get(op, str(op).removesuffix(".default")), operands, list(map(_type, results)))

    def _conversion(self, node: Node) -> Value | None:
        """One spelling for a change of dtype, whatever it says of the device."""
        source: Any = node.args[0]
        dtype = node.meta["val"].dtype
        if node.kwargs.get("memory_format") not in (None, pytorch.preserve_format):
            return None
        name, option = ("aten.clone", None) if dtype == _traced(source).dtype else ("prims.convert_element_type", dtype)
        return _create(name, [self.operand(source), _constant(option)], [_type(node.meta["val"])])[0]

    def _arithmetic(self, name: str, given: Sequence[Any], traced: Any) -> Value:
        kinds = {_SCALARS.get(type(_traced(each))) for each in given}
        kind = "float" if "float" in kinds else "bool" if kinds == {"bool"} else "int"
        operands = [self.operand(each, kind) for each in given]
        if kind == "float":
            operands = [_create("aten.Float.Scalar", [each], [_type(0.0)])[0] for each in operands]
        elif name == "pow":
            kind = "int_to_int"
        return _create(_ARITHMETIC.get(name, f"aten.{name}.{{}}").format(kind), operands, [_type(traced)])[0]


def _traced(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _create(name: str, operands: list[Value], types: list[ir.Type]) -> list[Value]:
    """As a `torch.operator`, unless torch-mlir has the op and agrees with torch on its operands."""
    if ir.Context.current.is_registered_operation(f"torch.{name}"):
        op = emit(f"torch.{name}", operands, types)
        try:
            op.verify()
            return list(op.results)
        except ir.MLIRError:
            op.erase()
    return list(
        ir.Operation.create("torch.operator", types, operands, {"name": ir.StringAttr.get(f"torch.{name}")}).results
    )


def _constant(value: Any) -> Value:
    if isinstance(value, pytorch.dtype):
        return torch.constant(dtype_number(value))
    if isinstance(value, complex):
        return _create("aten.Complex.float_float", [_constant(value.real), _constant(value.imag)], [_type(value)])[0]
    if isinstance(value, str | pytorch.device):
        kind = "str" if isinstance(value, str) else "Device"
        return torch.create(f"constant.{kind.lower()}", [], f"!torch.{kind}", value=ir.StringAttr.get(str(value)))
    if isinstance(value, int | float | None) or value in _NUMBERED:
        return torch.constant(_NUMBERED.get(value, value))
    raise TypeError(f"found an argument of type {type(value).__name__}, expected tensors and constants")


def _type(traced: Any) -> ir.Type:
    if isinstance(traced, list | tuple):
        return ir.Type.parse("!torch.list<vtensor>")
    if type(traced) in _SCALARS:
        return ir.Type.parse(f"!torch.{_SCALARS[type(traced)]}")
    if not isinstance(traced, Tensor) or traced.dtype not in _ELEMENTS or traced.layout != pytorch.strided:
        found = f"a {traced.layout} tensor of {traced.dtype}" if isinstance(traced, Tensor) else type(traced).__name__
        raise TypeError(f"found {found}, expected a dense tensor of {', '.join(torch.DTYPES.values())}")
    # A size stays a symbol even after export has found its only value.
    sizes = (size.node.expr if isinstance(size, pytorch.SymInt) else size for size in traced.shape)
    static = tuple(int(size) if getattr(size, "is_number", True) else None for size in sizes)
    return torch.TensorType(static, _ELEMENTS[traced.dtype]).torch
