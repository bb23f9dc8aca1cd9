"""The `arith` and `math` ops."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from trilith._emulator.hazards import HazardError
from trilith._emulator.lockstep import LockstepGroup, Rules, Step
from trilith._emulator.program import Node
from trilith._emulator.values import Array, every, round_to, widen

RULES = Rules()

Function: TypeAlias = Callable[..., Any]
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def apply(node: Node, function: Function) -> Step:
    """The step that sets an op's result to `function` of its operands. The common arities are spelt out for speed."""
    (result,), operands = node.results, node.operands
    first, last = operands[0], operands[-1]

    def unary(group: LockstepGroup) -> None:
        registers = group.registers
        registers[result] = function(registers[first])

    def binary(group: LockstepGroup) -> None:
        registers = group.registers
        registers[result] = function(registers[first], registers[last])

    def general(group: LockstepGroup) -> None:
        registers = group.registers
        registers[result] = function(*[registers[slot] for slot in operands])

    return {1: unary, 2: binary}.get(len(operands), general)


# Integers, which are held signed


def _as_unsigned(value: Array) -> Array:
    return value.view(f"u{value.itemsize}")


def _as_signed(value: Array) -> Array:
    return -value.view(np.int8) if value.dtype == np.bool_ else value


def _unsigned(function: Function) -> Function:
    return lambda left, right: function(_as_unsigned(left), _as_unsigned(right)).view(left.dtype)


def _dividing(function: Function) -> Function:
    def divide(left: Array, right: Array) -> Any:
        if not every(right):
            raise HazardError("undefined", "divides by zero")
        return function(left, right)

    return divide


_INTEGER_OPS: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _dividing(lambda left, right: (left - np.fmod(left, right)) // right),
    "arith.divui": _dividing(_unsigned(np.floor_divide)),
    "arith.remsi": _dividing(np.fmod),
    "arith.remui": _dividing(_unsigned(np.remainder)),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrui": _unsigned(np.right_shift),
    "arith.shrsi": np.right_shift,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minui": _unsigned(np.minimum),
    "arith.maxui": _unsigned(np.maximum),
}


@RULES.runs(*_INTEGER_OPS)
def _integer_op(node: Node) -> Step:
    function = _INTEGER_OPS[node.name]
    if node.result_types[0].element == "i1" and node.name not in ("arith.andi", "arith.ori", "arith.xori"):
        return apply(node, lambda left, right: function(_as_signed(left), _as_signed(right)) & 1 != 0)
    return apply(node, function)


_ORDERS: tuple[Function, ...] = (np.less, np.less_equal, np.greater, np.greater_equal)


@RULES.runs("arith.cmpi")
def _compare_integers(node: Node) -> Step:
    """The predicates are eq and ne, the four signed orders, and the four unsigned."""
    predicate = node.attributes["predicate"]
    compare = (np.equal, np.not_equal, *_ORDERS, *_ORDERS)[predicate]
    view = _as_unsigned if predicate >= 6 else _as_signed
    return apply(node, lambda left, right: compare(view(left), view(right)))


@RULES.runs("arith.select")
def _select(node: Node) -> Step:
    return apply(node, np.where)


# Floats


def _flush(value: Array) -> Array:
    return np.where(np.abs(value) < _SMALLEST_NORMAL, value * 0, value)


_FLOAT_OPS: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "math.absf": np.abs,
    "math.exp2": lambda value: _flush(np.exp2(value)),
    "math.log2": lambda value: np.log2(_flush(value)),
    "math.sqrt": lambda value: np.sqrt(_flush(value)),
    "math.rsqrt": lambda value: 1 / np.sqrt(_flush(value)),
    "math.fma": lambda a, b, c: (np.multiply(a, b, dtype=np.float64) + c).astype(np.float32),
}


@RULES.runs(*_FLOAT_OPS)
def _float_op(node: Node) -> Step:
    function, dtype = _FLOAT_OPS[node.name], node.result_types[0].dtype
    if dtype == np.float32:
        return apply(node, function)
    return apply(node, lambda *operands: round_to(function(*map(widen, operands)), dtype))


_ORDERED: tuple[Function, ...] = (
    lambda left, right: (left < right) & False,
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda left, right: (left < right) | (left > right),
    lambda left, right: (left == left) & (right == right),
)
# ueq, ugt, uge, ult, ule, une, uno and true are the negations of one, ole, olt, oge, ogt, oeq, ord and false.
_NEGATED = (6, 5, 4, 3, 2, 1, 7, 0)


@RULES.runs("arith.cmpf")
def _compare_floats(node: Node) -> Step:
    unordered, index = divmod(node.attributes["predicate"], len(_ORDERED))
    compare = _ORDERED[_NEGATED[index] if unordered else index]
    return apply(node, lambda left, right: compare(widen(left), widen(right)) ^ bool(unordered))


_CASTS: dict[str, Callable[[Array, np.dtype[Any]], Any]] = {
    "arith.extf": lambda value, dtype: widen(value),
    "arith.truncf": round_to,
    "arith.extsi": lambda value, dtype: _as_signed(value).astype(dtype),
    "arith.extui": lambda value, dtype: _as_unsigned(value).astype(dtype),
    "arith.trunci": lambda value, dtype: (value & 1 if dtype == np.bool_ else value).astype(dtype),
    "arith.sitofp": lambda value, dtype: round_to(_as_signed(value), dtype),
    "arith.uitofp": lambda value, dtype: round_to(_as_unsigned(value), dtype),
    "arith.fptosi": lambda value, dtype: widen(value).astype(dtype),
    "arith.bitcast": lambda value, dtype: value.view(dtype),
}


@RULES.runs(*_CASTS)
def _cast(node: Node) -> Step:
    cast, dtype = _CASTS[node.name], node.result_types[0].dtype
    return apply(node, lambda value: cast(value, dtype))
