"""Upstream arithmetic and structured control flow, written with Python's operators.

One class serves sizes on the host, tiles in a kernel body, and a thread's vectors in the lowering.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from numbers import Real
from typing import TypeAlias

from trilith.dialect.mlir import ir
from trilith.dialect.scalars import f32, integer, is_float
from trilith.dialect.structure import emit
from trilith.dialect.tile.compute import Broadcast, Splat

Operand: TypeAlias = "Expr | int | float"

LOG2_E = math.log2(math.e)

_LARGEST_EXPONENT = 8
_SMALLEST_NORMAL, _TO_NORMAL = 2.0**-126, 2.0**24
_INTEGER_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5, "below": 6}
_FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}
_NEUTRAL: dict[str | None, int] = dict.fromkeys(("addi", "subi", "ori", "xori", "shli", "shrui"), 0)
_NEUTRAL |= {"muli": 1, "divui": 1}


@cache
def _parts(type_: ir.Type) -> tuple[ir.Type, ir.Type, tuple[int, ...]]:
    """The type, its element and its shape. Equal types give the same objects, which are quick to compare."""
    if isinstance(type_, ir.ShapedType):
        return type_, _parts(type_.element_type)[0], tuple(type_.shape)
    return type_, type_, ()


@cache
def with_element(type_: ir.Type, element: ir.Type) -> ir.Type:
    if isinstance(type_, ir.RankedTensorType):
        return ir.RankedTensorType.get(type_.shape, element, type_.encoding)
    return ir.VectorType.get(type_.shape, element) if isinstance(type_, ir.VectorType) else element


def constant(value: float, type_: ir.Type) -> "Expr":
    is_real = isinstance(type_, ir.FloatType)
    attribute = ir.FloatAttr.get(type_, float(value)) if is_real else ir.IntegerAttr.get(type_, int(value))
    return compute("arith.constant", [], type_, value=attribute)


_computed: "ContextVar[dict[object, Expr] | None]" = ContextVar("computed", default=None)


@contextmanager
def sharing() -> Iterator[None]:
    """Within this block, in which no op may be moved or erased, each insertion point computes a value only once.

    Over half of a thread's arithmetic repeats, and it is slow to build and to verify what `cse` will erase.
    """
    token = _computed.set({})
    try:
        yield
    finally:
        _computed.reset(token)


def compute(name: str, operands: Sequence[ir.Value], type_: ir.Type, **attributes: ir.Attribute) -> "Expr":
    """The one result of a pure upstream op."""
    if (computed := _computed.get()) is None:
        return Expr(emit(name, operands, [type_], **attributes).result, type_)
    key = ir.InsertionPoint.current, name, type_, *operands, *attributes.values()
    # `cse` erases an op that has no use, so a later one keeps its own place. A constant's place makes no difference.
    if (found := computed.get(key)) is None or (operands and not any(found.value.uses)):
        found = computed[key] = Expr(ir.Operation.create(name, [type_], operands, attributes).result, type_)
    return found


def lift(value: Operand, type_: ir.Type | None = None) -> "Expr":
    """A Python number as a constant: of `type_`, or else i1, i32 or f32."""
    if isinstance(value, Expr):
        return value
    if not isinstance(value, int | float | Real):
        remedy = "give a tensor to the program as an argument, and load a box of it"
        raise TypeError(f"found an operand of type {type(value).__name__}, expected a Value or a number: {remedy}")
    if type_ is None:
        type_ = ir.F32Type.get() if isinstance(value, float) else integer(1 if isinstance(value, bool) else 32)
    elif not isinstance(value, int) and not isinstance(type_, ir.FloatType) and not float(value).is_integer():
        raise TypeError(f"found {value} beside a value of {type_}, expected a whole number: `cast` that to a float")
    return constant(value, type_)


class Expr:
    """An SSA value. Operands broadcast as in NumPy. `//`, `%` and `>>` are for values that are not negative."""

    def __init__(self, value: ir.Value, type_: ir.Type | None = None) -> None:
        """`type_` is the value's, from a caller that has it at hand."""
        self.value = value
        self.type, self.element, self.shape = _parts(value.type if type_ is None else type_)

    def broadcast(self, shape: Sequence[int]) -> "Expr":
        """To a vector if `shape` has one axis, to a tile if it has two."""
        if self.shape == tuple(shape):
            return self
        if len(shape) == 1:
            return compute("vector.broadcast", [self.value], ir.VectorType.get(list(shape), self.element))
        grow = Broadcast if self.shape else Splat
        return Expr(grow(self.value, ir.RankedTensorType.get(list(shape), self.element)).result)

    def to(self, element: ir.Type) -> "Expr":
        """Converted to another element type. Integers are signed, but i1 counts as 0 or 1."""
        source = self.element
        if source == element:
            return self
        if is_float(source) != is_float(element):
            name = "fptosi" if is_float(source) else "uitofp" if source.width == 1 else "sitofp"
        elif source.width == element.width:
            return self.to(ir.F32Type.get()).to(element)
        elif is_float(source):
            name = "extf" if source.width < element.width else "truncf"
        else:
            name = "trunci" if source.width > element.width else "extui" if source.width == 1 else "extsi"
        return compute(f"arith.{name}", [self.value], with_element(self.type, element))

    def bitcast(self, element: ir.Type) -> "Expr":
        return compute("arith.bitcast", [self.value], with_element(self.type, element))

    def __bool__(self) -> bool:
        raise TypeError("a value in the IR has no truth value yet: use `when` or `where`")

    def __add__(self, other: Operand) -> "Expr":
        return binary("addi", "addf", self, other)

    def __sub__(self, other: Operand) -> "Expr":
        return binary("subi", "subf", self, other)

    def __rsub__(self, other: Operand) -> "Expr":
        return binary("subi", "subf", other, self)

    def __neg__(self) -> "Expr":
        return self * -1  # Unlike 0 - x, this is exact for floats, so it becomes a modifier of the operand.

    def __abs__(self) -> "Expr":
        return absolute(self)

    def __mul__(self, other: Operand) -> "Expr":
        return binary("muli", "mulf", self, other)

    def __pow__(self, exponent: int) -> "Expr":
        if not isinstance(exponent, int | float) or exponent not in range(1, _LARGEST_EXPONENT + 1):
            found = exponent if isinstance(exponent, int | float) else f"of type {type(exponent).__name__}"
            remedy = "use `sqrt`, `rsqrt`, or `exp` and `log`"
            raise TypeError(f"found an exponent {found}, expected a whole one from 1 to {_LARGEST_EXPONENT}: {remedy}")
        return math.prod([self] * (int(exponent) - 1), start=Expr(self.value, self.type))

    def __truediv__(self, other: Operand) -> "Expr":
        return binary(None, "divf", self, other)

    def __rtruediv__(self, other: Operand) -> "Expr":
        return binary(None, "divf", other, self)

    def __floordiv__(self, other: Operand) -> "Expr":
        return binary("divui", None, self, other)

    def __rfloordiv__(self, other: Operand) -> "Expr":
        return binary("divui", None, other, self)

    def __mod__(self, other: Operand) -> "Expr":
        return binary("remui", None, self, other)

    def __and__(self, other: Operand) -> "Expr":
        return binary("andi", None, self, other)

    def __or__(self, other: Operand) -> "Expr":
        return binary("ori", None, self, other)

    def __xor__(self, other: Operand) -> "Expr":
        return binary("xori", None, self, other)

    def __lshift__(self, other: Operand) -> "Expr":
        return binary("shli", None, self, other)

    def __rshift__(self, other: Operand) -> "Expr":
        return binary("shrui", None, self, other)

    def __invert__(self) -> "Expr":
        return self ^ -1

    def __lt__(self, other: Operand) -> "Expr":
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return compare("gt", self, other)

    def __ge__(self, other: Operand) -> "Expr":
        return compare("ge", self, other)

    def __eq__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return compare("eq", self, other)

    def __ne__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return compare("ne", self, other)

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__


def _common(*operands: Operand, shape: tuple[int, ...] = ()) -> list[Expr]:
    """The operands with one element type and one shape."""
    element = next((operand.element for operand in operands if isinstance(operand, Expr)), None)
    values = [lift(operand, element) for operand in operands]
    for value in values[1:]:
        if value.element is not values[0].element:
            is_host = any(isinstance(each.element, ir.IndexType) for each in values)
            remedy = "inside a kernel, ask the tensor for its `shape` again" if is_host else "`cast` one of them"
            raise TypeError(f"found operands of {values[0].element} and {value.element}, expected one dtype: {remedy}")
    shapes = {shape, *[value.shape for value in values]}
    if len(shapes) == 1:
        return values
    largest = tuple(map(max, zip(*shapes - {()}, strict=True)))
    return [value.broadcast(largest) for value in values]


def _pair(left: Operand, right: Operand) -> Sequence[Expr]:
    """`_common`, but quick for most of a kernel's arithmetic."""
    if isinstance(left, Expr):
        right = lift(right, left.element)
        if left.shape == right.shape and left.element is right.element:
            return left, right
    return _common(left, right)


def binary(for_integers: str | None, for_floats: str | None, left: Operand, right: Operand) -> Expr:
    if isinstance(left, Expr) and isinstance(right, int) and _NEUTRAL.get(for_integers) == right:
        return Expr(left.value, left.type)
    left, right = _pair(left, right)
    type_ = left.type
    name = for_floats if isinstance(left.element, ir.FloatType) else for_integers
    if name is None:
        raise TypeError(
            f"found operands of {left.element}, expected {'floats' if for_floats else 'integers'}: `cast` them"
        )
    return compute(f"arith.{name}", [left.value, right.value], type_)


def compare(relation: str, left: Operand, right: Operand) -> Expr:
    """`relation` is eq, ne, lt, le, gt, ge, or `below`: less as unsigned integers."""
    left, right = _pair(left, right)
    name, predicates = ("cmpf", _FLOAT_PREDICATES) if is_float(left.element) else ("cmpi", _INTEGER_PREDICATES)
    predicate = ir.IntegerAttr.get(integer(64), predicates[relation])
    result = with_element(left.type, integer(1))
    return compute(f"arith.{name}", [left.value, right.value], result, predicate=predicate)


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    chosen, otherwise = _common(chosen, otherwise, shape=condition.shape)
    operands = [condition.broadcast(chosen.shape).value, chosen.value, otherwise.value]
    return compute("arith.select", operands, chosen.type)


def maximum(left: Operand, right: Operand) -> Expr:
    """Of floats, a NaN loses."""
    return binary("maxsi", "maxnumf", left, right)


def minimum(left: Operand, right: Operand) -> Expr:
    return binary("minsi", "minnumf", left, right)


def at_least(value: Expr, floor: Operand) -> Expr:
    """Of floats. A NaN stays."""
    return binary(None, "maximumf", value, floor)


def clamp(value: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(value, low), high)


def ceil_div(value: Expr, divisor: Expr | int) -> Expr:
    return (value + (divisor - 1)) // divisor


def fma(left: Operand, right: Operand, addend: Operand) -> Expr:
    operands = _common(left, right, addend)
    return compute("math.fma", [operand.value for operand in operands], operands[0].type)


def absolute(value: Operand) -> Expr:
    value = lift(value)
    return _unary("math.absf", value) if is_float(value.type) else maximum(value, -value)


def _unary(name: str, value: Expr) -> Expr:
    return compute(name, [value.value], value.type)


def _in_f32(function: Callable[[Expr], Expr]) -> Callable[[Operand], Expr]:
    """The special functions exist for f32 alone. A narrower float is rounded back, and an integer gives an f32."""

    @wraps(function)
    def widened(value: Operand) -> Expr:
        value = lift(value)
        result = function(value.to(f32()))
        return result.to(value.element) if is_float(value.type) else result

    return widened


@_in_f32
def exp2(value: Expr) -> Expr:
    return _unary("math.exp2", value)


@_in_f32
def exp(value: Expr) -> Expr:
    return exp2(value * LOG2_E)


@_in_f32
def log(value: Expr) -> Expr:
    return _unary("math.log2", value) * math.log(2)


@_in_f32
def sigmoid(value: Expr) -> Expr:
    return 1.0 / (1.0 + exp2(value * -LOG2_E))


@_in_f32
def tanh(value: Expr) -> Expr:
    square = value * value  # Near zero the other form cancels.
    return where(
        square < 1 / 256, value * (square * (square * (2 / 15) - 1 / 3) + 1.0), sigmoid(value * 2.0) * 2.0 - 1.0
    )


@_in_f32
def sqrt(value: Expr) -> Expr:
    return _root("math.sqrt", value, 0.5)


@_in_f32
def rsqrt(value: Expr) -> Expr:
    return _root("math.rsqrt", value, -0.5)


def _root(name: str, value: Expr, exponent: float) -> Expr:
    """The instruction takes a subnormal number for zero, so such a number is scaled up, and its root back."""
    subnormal = value < _SMALLEST_NORMAL
    root = _unary(name, where(subnormal, value * _TO_NORMAL, value))
    return where(subnormal, root * _TO_NORMAL**-exponent, root)


class Variable(Expr):
    """A name for one value after another. A `loop` or `when` in which it is set must carry it."""

    def __init__(self, initial: Operand) -> None:
        super().__init__(lift(initial).value)

    def set(self, value: Operand) -> None:
        super().__init__(lift(value, self.element).broadcast(self.shape).value)

    def snapshot(self) -> Expr:
        return Expr(self.value)


def _assign(variables: Sequence[Variable], values: Sequence[ir.Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = value


def _yield(variables: Sequence[Variable]) -> None:
    emit("scf.yield", [variable.value for variable in variables], [])


@contextmanager
def loop(start: Operand, stop: Operand, step: Operand = 1, *, carry: Sequence[Variable] = ()) -> Iterator[Expr]:
    """An `scf.for` over i32, whose body is the `with` block."""
    types = [variable.type for variable in carry]
    bounds = [lift(bound).value for bound in (start, stop, step)]
    op = emit("scf.for", bounds + [variable.value for variable in carry], types, regions=1)
    body = op.regions[0].blocks.append(integer(32), *types)
    counter, *carried = body.arguments
    _assign(carry, carried)
    with ir.InsertionPoint(body):
        yield Expr(counter)
        _yield(carry)
    _assign(carry, op.results)


def either(condition: Expr) -> list[ir.InsertionPoint]:
    """An `scf.if` without results. Gives the places of its two arms."""
    arms = []
    for region in emit("scf.if", [condition.value], [], regions=2).regions:
        with ir.InsertionPoint(region.blocks.append()):
            arms.append(ir.InsertionPoint(emit("scf.yield", [], [])))
    return arms


@contextmanager
def when(condition: Expr, *, carry: Sequence[Variable] = ()) -> Iterator[None]:
    """An `scf.if`, whose body is the `with` block."""
    op = emit("scf.if", [condition.value], [variable.type for variable in carry], regions=2)
    if carry:
        with ir.InsertionPoint(op.regions[1].blocks.append()):
            _yield(carry)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        _yield(carry)
    _assign(carry, op.results)
