"""What export assumed of the inputs' sizes, as assertions at the start of the function.

A call that broke one would follow the wrong branch, or read out of bounds.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from torch import SymInt, Tensor

from trilith._runtime.arguments import TRACED_FOR
from trilith.dialect import torch
from trilith.dialect.definition import Value
from trilith.dialect.errors import CompileError
from trilith.dialect.mlir import ir
from trilith.dialect.structure import emit

# By the names of sympy's classes, and of those that torch adds.
_INTEGERS = {"Add": "aten.add.int", "Mul": "aten.mul.int", "Max": "prim.max.int", "Min": "prim.min.int"}
_INTEGERS |= dict.fromkeys(("FloorDiv", "CleanDiv"), "aten.floordiv.int")
_INTEGERS |= dict.fromkeys(("Mod", "PythonMod"), "aten.remainder.int")
_BOOLEANS = {"Equality": "aten.eq.int", "Unequality": "aten.ne.int", "LessThan": "aten.le.int"}
_BOOLEANS |= {"StrictLessThan": "aten.lt.int", "GreaterThan": "aten.ge.int", "StrictGreaterThan": "aten.gt.int"}
_BOOLEANS |= {"And": "aten.__and__.bool", "Or": "aten.__or__.bool"}

_ADVICE = ", as torch.export assumes. To run smaller ones, compile the module with example inputs"


def add_guards(
    function: Any, names: Sequence[str], inputs: Sequence[Tensor], ranges: Mapping[Any, Any], is_own: bool
) -> None:
    """`inputs` are the traced tensors of the function's first arguments, and `is_own` says that trilith traced them."""
    block = function.regions[0].blocks[0]
    with ir.InsertionPoint.at_block_begin(block), ir.Location.unknown():
        sizes: list[tuple[Any, Value, sympy.Symbol]] = []
        for name, argument, tensor in zip(names, block.arguments, inputs, strict=False):
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, SymInt):
                    value = torch.create("aten.size.int", [argument, axis], "!torch.int")
                    sizes.append((size.node, value, sympy.Symbol(f"{name}.size({axis})")))
        values = {shown: value for _, value, shown in sizes}
        renaming = {node.expr: shown for node, _, shown in reversed(sizes) if node.expr.is_Symbol}
        conditions = [sympy.Eq(shown, node.expr.xreplace(renaming)) for node, _, shown in sizes]
        advised = set()
        for environment in {node.shape_env for node, _, _ in sizes}:
            for symbol, shown in renaming.items():
                least = 1 if is_own or _guards_size_one(environment, symbol) else 2
                conditions += _bounds(shown, ranges.get(symbol), least)
                advised |= set() if is_own else {shown >= least}
            conditions += [environment.replace(guard.expr).xreplace(renaming) for guard in environment.guards]
        for condition in dict.fromkeys(conditions):
            if condition is not sympy.true and condition.free_symbols <= values.keys():
                message = ir.StringAttr.get(f"{TRACED_FOR} {_shown(condition)}{_ADVICE * (condition in advised)}")
                emit("torch.runtime.assert", [_build(condition, values)], [], message=message)


def _guards_size_one(environment: Any, symbol: sympy.Symbol) -> bool:
    """Export takes a dynamic size to be 2 or more, whatever range it is given, and records no branch that this decides.

    With `backed_size_oblivious` it takes it to be 1 or more. A program that was read from a file does not say which.
    """
    return symbol in environment.var_to_sources and bool(environment.var_to_range[symbol].lower < 2)


def _bounds(size: sympy.Symbol, allowed: Any, least: int) -> list[Any]:
    lower = [size >= (least if allowed is None else max(least, allowed.lower))]
    upper = [size <= allowed.upper] if allowed is not None and isinstance(allowed.upper, sympy.Integer) else []
    return lower + upper


def _shown(condition: Any) -> str:
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)


def _build(formula: Any, values: Mapping[Any, Value]) -> Value:
    kind = type(formula).__name__
    if formula in values:
        return values[formula]
    if isinstance(formula, sympy.Integer):
        return torch.constant(int(formula))
    if kind in ("Pow", "PowByNatural") and isinstance(formula.args[1], sympy.Integer) and formula.args[1] > 0:
        kind, terms = "Mul", [formula.args[0]] * int(formula.args[1])
    elif kind in _INTEGERS or kind in _BOOLEANS:
        terms = formula.args
    else:
        advice = "export it with static sizes, and compile the ExportedProgram"
        raise CompileError(f"found that the function depends on {formula}, which a program cannot check: {advice}")
    name, type_ = (_INTEGERS[kind], "!torch.int") if kind in _INTEGERS else (_BOOLEANS[kind], "!torch.bool")
    return functools.reduce(lambda *pair: torch.create(name, pair, type_), [_build(each, values) for each in terms])
