"""The IR op of a declaration: its class, its builder and its verifier."""

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from types import new_class
from typing import TYPE_CHECKING, Any, ClassVar

from trilith.dialect import definition, fields, user
from trilith.dialect.composite import Composite, index_constant, require_type, size_of, tensor_type
from trilith.dialect.definition import InvalidError, Value, require
from trilith.dialect.donation import donate
from trilith.dialect.effects import Effects
from trilith.dialect.fields import Field, Gradients, Length, Operand, Result, Tensor, Updated
from trilith.dialect.mlir import ext, ir
from trilith.dialect.scalars import FLOAT_TYPES, scalar
from trilith.dialect.spec import DECLARATIONS, Declaration, Item, RuleError, TensorType
from trilith.dialect.structure import producer

_ATTRIBUTE_HINTS: dict[type, object] = {
    fields.Flag: bool,
    fields.Count: int,
    fields.Number: float,
    fields.Factors: definition.Floats,
    fields.Choice: str,
}


class Declared(Composite):
    if TYPE_CHECKING:
        declaration: ClassVar[type[Declaration]]
        specs: ClassVar[dict[str, Field[Any]]]

    def __init__(self, *positional: Any, **named: Any) -> None:
        given = dict(zip(self.declared, positional, strict=False), **named)
        op = self.declaration.bind(given, _type_of, in_ir=True)
        found = {name: _stored(spec, getattr(op, name)) for name, spec in self.specs.items()}
        for name, spec, like in op.outputs():
            if isinstance(spec, Gradients) and name not in given:
                found[name] = [*found[name], _result_type(op, spec, like)]
            elif not isinstance(spec, Gradients) and not isinstance(found[name], ir.Type):
                found[name] = _result_type(op, spec, like, found[name])
        unknown = {name: value for name, value in given.items() if name not in self.declaration.specs}
        super().__init__(**found, **unknown)

    def bound(self) -> Declaration:
        """Defaults are for building: an operand that the IR lacks stays absent."""
        op = self.declaration.bind({}, _type_of, in_ir=True)
        vars(op).update({name: getattr(self, name) for name in self.specs})
        return op

    def identifying_attributes(self) -> dict[str, ir.Attribute]:
        added = {name: spec for name, spec in self.specs.items() if spec.added}
        operands = [name for name, spec in added.items() if isinstance(spec, Operand)]
        if any(name in self.attributes for name in added) or any(getattr(self, name) is not None for name in operands):
            return self.all_attributes()
        found = {name: value for name, value in self.all_attributes().items() if name not in added}
        if operands:
            found["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(
                list(found["operandSegmentSizes"])[: -len(operands)]
            )
        return found

    def signature(self) -> Mapping[str, Any]:
        specs = self.bound().current_specs().items()
        return {name: spec for name, spec in specs if isinstance(spec, Tensor)}

    def check(self) -> None:
        super().check()
        for name, spec in self.specs.items():
            _check_field(name, spec, getattr(self, name))
        op = self.bound()
        try:
            op.check()
            op.check_derived_sizes()
            self._check_results(op)
        except RuleError as error:
            raise InvalidError(str(error)) from None

    def _check_results(self, op: Declaration) -> None:
        outputs = list(op.outputs())
        for name in (name for name, spec in self.specs.items() if isinstance(spec, Gradients)):
            found, count = len(getattr(self, name)), sum(each == name for each, _, _ in outputs)
            require(found == count, f"must give {count} gradients in '{name}', found {found}")
        for result, (name, spec, like) in zip(self.results, outputs, strict=True):
            type_, stated = _type_of(result), op.result_type(spec, like)
            is_tensor = isinstance(result.type, ir.RankedTensorType)
            if spec.free == "element" and stated.element in fields.INTEGERS:
                choices = [tensor_type(stated.shape, scalar(each)) for each in fields.INTEGERS]
                expected = " or ".join(map(str, choices))
                require(result.type in choices, f"result '{name}' must be {expected}, found {result.type}")
            elif spec.free == "element":
                fits = is_tensor and type_.shape == stated.shape and type_.element in FLOAT_TYPES
                require(fits, f"result '{name}' must hold floats in the shape of '{spec.like}', found {result.type}")
            elif spec.free == "shape":
                fits = is_tensor and type_.element == stated.element
                require(fits, f"result must be a tensor of {stated.element} like '{spec.like}', found {result.type}")
            elif spec.free == "dynamic sizes" and is_tensor and len(type_.shape) == len(stated.shape):
                sizes = zip(spec.axes or (), type_.shape, stated.shape, strict=True)
                shape = [own if axis.dynamic and None in (own, size) else size for axis, own, size in sizes]
                require_type(result, name, _result_type(op, spec, like, shape))
            else:
                label = f"d_{like.label}" if like and isinstance(spec, Gradients) else name
                require_type(result, label, _result_type(op, spec, like))


def declare_dialect(family: str) -> Any:
    """Makes the IR op of each of the family's declarations."""
    import_module(f"trilith.dialect.{family}")
    dialect = new_class(family.capitalize(), (ext.Dialect,), {"name": family})
    for name, declaration in DECLARATIONS.items():
        if name.startswith(f"{family}."):
            declaration.op_class = declaration.register(_op_class(declaration, dialect, name.partition(".")[2]))
    return dialect


def build_call(declaration: type[Declaration], arguments: Mapping[str, Any]) -> list[Value]:
    """The IR for a call from Python, whose arguments have their public names. Gives what the call gives."""
    renamed = {spec.public: name for name, spec in declaration.specs.items() if spec.public}
    given = {renamed.get(name, name): value for name, value in arguments.items()}
    given = {name: value for name, value in given.items() if name in declaration.specs and value is not None}
    op = declaration.bind(given, _type_of, in_ir=True)
    for _, spec, like in op.outputs():
        if like and isinstance(spec, Updated) and producer(like.value) is None:
            donate(like.value)
    if declaration.op_name is None:
        return list(op.expand())
    built = declaration(**given)
    wanted = {name for name, _, _ in op.outputs(of_call=True)}
    return [result for result, (name, _, _) in zip(built.results, op.outputs(), strict=True) if name in wanted]


def overwritten(result: Value) -> Value | None:
    """The operand that `result` is an update of, if it is one."""
    if isinstance(call := producer(result), user.Call):
        return call.updates().get(result)
    if not isinstance(op := producer(result), Declared):
        return None
    pairs = zip(op.results, op.bound().outputs(), strict=True)
    updated = (like for own, (_, spec, like) in pairs if own == result and isinstance(spec, Updated))
    return next((like.value for like in updated if like), None)


def _op_class(declaration: type[Declaration], dialect: Any, name: str) -> Any:
    specs = {name: spec for name, spec in declaration.specs.items() if spec.only != "call"}
    namespace = {
        "__annotations__": {name: _hint(spec) for name, spec in specs.items()},
        "__doc__": declaration.__doc__,
        "__module__": declaration.__module__,
        **{name: each.default for name, each in specs.items() if not (each.default is None or callable(each.default))},
    }
    updated = " ".join(str(spec.like) for spec in specs.values() if isinstance(spec, Updated))
    options = {
        "dialect": dialect,
        "name": name,
        **({"effects": Effects(writes=updated)} if updated else {"pure": True}),
    }
    made: Any = new_class(declaration.__name__, (Declared,), options, lambda body: body.update(namespace))
    made.declaration, made.specs = declaration, specs
    for base in declaration.__mro__:
        for member in (member for member, value in vars(base).items() if isinstance(value, property)):
            setattr(made, member, property(lambda op, member=member: getattr(op.bound(), member)))  # type: ignore[misc]
    return made


def _hint(spec: Field[Any]) -> object:
    if isinstance(spec, Operand):
        return Sequence[Value] if spec.many else Value | None if spec.optional else Value
    if isinstance(spec, Result):
        return Sequence[definition.Result] if isinstance(spec, Gradients) else definition.Result
    return _ATTRIBUTE_HINTS[type(spec)]


def _stored(spec: Field[Any], value: Any) -> Any:
    if value is None and (isinstance(spec, Gradients) or (isinstance(spec, Operand) and spec.many)):
        return []
    return index_constant(value) if isinstance(spec, Length) and isinstance(value, int) else value


def _type_of(value: Value) -> TensorType:
    if not isinstance(type_ := value.type, ir.RankedTensorType | ir.MemRefType):  # as it is while the op is lowered
        return TensorType((), "no tensor")
    return TensorType(tuple(size_of(value, axis) for axis in range(type_.rank)), str(type_.element_type))


def _result_type(
    op: Declaration, spec: Result, like: Item | None, shape: Sequence[int | None] | None = None
) -> ir.Type:
    stated = op.result_type(spec, like)
    return tensor_type(stated.shape if shape is None else shape, scalar(stated.element))


def _check_field(name: str, spec: Field[Any], value: Any) -> None:
    match spec:
        case Length():
            require(isinstance(value.type, ir.IndexType), f"'{name}' must be of type index, found {value.type}")
        case fields.Count():
            require(value >= spec.least or value == spec.default, f"{name} must be {spec.least} or more, found {value}")
        case fields.Number():
            require(math.isfinite(value), f"{name} must be finite, found {value}")
        case fields.Factors():
            require(all(0 < each < math.inf for each in value), f"{name} must be finite and positive, found {value}")
        case fields.Choice():
            require(value in spec.options, f"{name} must be one of {', '.join(spec.options)}, found '{value}'")
