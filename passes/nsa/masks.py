"""Proves that a mask is a causal sliding window, whatever its size and however it was spelt.

The ops that build the mask are run on descriptions instead of tensors. An integer tensor is linear in its row and its
column. A comparison of one whose two slopes cancel depends on `row - column` alone, changing its value at one place,
and so does any elementwise function of such comparisons. To try each of those places is then to try every element.
"""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, producer
from trilith.dialect.torch import is_literal, literal, operands_of, type_of

Extent: TypeAlias = Hashable  # a number, or what a dynamic size was computed from

_MOST_OPS = 100  # in a mask. It bounds the recursion.
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "where": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "masked_fill": lambda otherwise, condition, chosen: chosen if condition else otherwise,
}
_ELEMENTWISE |= dict.fromkeys(("logical_and", "bitwise_and", "__and__"), lambda *terms: all(terms))
_ELEMENTWISE |= dict.fromkeys(("logical_or", "bitwise_or", "__or__"), lambda *terms: any(terms))
_ELEMENTWISE |= dict.fromkeys(("logical_not", "bitwise_not"), operator.not_)


class _Linear(NamedTuple):
    row: int
    column: int
    offset: int


class _Steps(NamedTuple):
    """A function of `row - column` that is constant from each cut up to the next."""

    at: Callable[[int], float]
    cuts: frozenset[int] = frozenset()


class _Matrix(NamedTuple):
    """The last two axes of a tensor that is the same along all others."""

    rows: Extent
    columns: Extent
    elements: _Linear | _Steps


class _UnknownError(Exception):
    pass


def window_of(mask: Value) -> tuple[int, Extent] | None:
    """How many keys each query sees, and the side of the square mask, which is boolean or to be added to the scores."""
    try:
        rows, columns, elements = _Reader().read(mask)
        steps = _as_steps(elements)
    except _UnknownError:
        return None
    seen, hidden = (True, False) if _element(mask) == "i1" else (0, -math.inf)
    cuts = sorted({0, *steps.cuts})
    window = next((cut for cut in cuts if cut >= 0 and steps.at(cut) != seen), 0)
    exact = all(steps.at(each) == (seen if 0 <= each < window else hidden) for each in (cuts[0] - 1, *cuts))
    return (window, rows) if exact and window and rows == columns != 1 else None


def extent(size: Any) -> Extent:
    """Of a literal. Equal extents are equal at run time."""
    if not isinstance(size, ir.Value):
        return size if isinstance(size, int) else object()
    found = operands_of(size, "aten.size.int")
    return (found[0], extent(literal(found[1]))) if found else (size,)


class _Reader:
    def __init__(self) -> None:
        self._budget = _MOST_OPS

    def read(self, value: Value) -> _Matrix:
        if isinstance(number := literal(value), int | float):
            return _Matrix(1, 1, _uniform(number))
        op, self._budget = producer(value), self._budget - 1
        _require(op is not None and self._budget > 0 and type_of(value) is not None)
        name, operands = name_of(op).removeprefix("torch.aten.").partition(".")[0], list(op.operands)
        if name == "arange":
            return _arange(value, operands)
        if name in ("new_ones", "new_zeros", "new_full"):
            name, operands = name.removeprefix("new_"), operands[1:]
        if name in ("ones", "zeros", "full", "full_like", "scalar_tensor"):
            return _filled(name, operands, _element(value))
        if name in _ELEMENTWISE:
            _require(name in ("where", "masked_fill") or _element(value) == "i1")
            return self._elementwise(_ELEMENTWISE[name], operands, _element(value))
        if name in _COMPARISONS:
            rows, columns, difference = self._sum(operands[0], operands[1], -1)
            return _Matrix(rows, columns, _compare(_COMPARISONS[name], difference))
        if name in ("add", "sub"):
            _require(_element(value) in ("si32", "si64") and len(operands) == 3 and is_literal(operands[2], 1))
            return self._sum(operands[0], operands[1], 1 if name == "add" else -1)
        if name in ("tril", "triu"):
            return self._triangle(name, *operands)
        return self._view(name, value, operands)

    def _elementwise(self, function: Callable[..., Any], operands: list[Value], element: str) -> _Matrix:
        matrices = [self.read(each) for each in operands]
        parts = [_as_steps(each.elements) for each in matrices]
        cuts = frozenset().union(*(part.cuts for part in parts))
        convert = bool if element == "i1" else float
        steps = _Steps(lambda distance: convert(function(*(part.at(distance) for part in parts))), cuts)
        return _Matrix(*_broadcast(matrices), steps)

    def _sum(self, first: Value, second: Value, sign: int) -> _Matrix:
        matrices = [self.read(first), self.read(second)]
        terms = zip(*(_as_linear(each.elements) for each in matrices), strict=True)
        return _Matrix(*_broadcast(matrices), _Linear(*(left + sign * right for left, right in terms)))

    def _triangle(self, name: str, source: Value, diagonal: Value) -> _Matrix:
        rows, columns, elements = self.read(source)
        _require(isinstance(offset := literal(diagonal), int) and rows == columns != 1)
        inside = _compare(operator.le if name == "tril" else operator.ge, _Linear(-1, 1, -offset))
        steps = _as_steps(elements)
        kept = _Steps(lambda distance: steps.at(distance) if inside.at(distance) else 0, steps.cuts | inside.cuts)
        return _Matrix(rows, columns, kept)

    def _view(self, name: str, value: Value, operands: list[Value]) -> _Matrix:
        _require(name in ("alias", "clone", "slice", "unsqueeze", "view", "reshape", "expand"))
        matrix, before, after = self.read(operands[0]), _sizes(operands[0]), _sizes(value)
        if name == "slice":
            _require(is_literal(operands[2], None, 0) and is_literal(operands[4], 1) and before == after)
            _require(is_literal(operands[3], None, 2**63 - 1))
        elif len(before) == 1 and after[-2:] == (*before, 1) and name != "expand":  # A row becomes a column.
            _require(set(after[:-2]) <= {1})
            _, slope, offset = _as_linear(matrix.elements)
            return _Matrix(matrix.columns, 1, _Linear(slope, 0, offset))
        elif name == "expand":
            _require(before[-2:] == after[-2:])
        else:  # It may only put axes of one element in front.
            _require(after == (1,) * (len(after) - len(before)) + before)
            _require(name not in ("view", "reshape") or before.count(None) < 2)  # Two unknown sizes could trade places.
        return matrix


def _arange(value: Value, operands: list[Value]) -> _Matrix:
    """Its last four operands are options. Before them stand the end, the start and the end, or those and the step."""
    bounds = operands[:-4]
    _require(_element(value) in ("si32", "si64") and (len(bounds) == 1 or is_literal(bounds[0], 0)))
    _require(len(bounds) < 3 or is_literal(bounds[2], 1))
    return _Matrix(1, extent(literal(bounds[min(1, len(bounds) - 1)])), _Linear(0, 1, 0))


def _filled(name: str, operands: list[Value], element: str) -> _Matrix:
    if name == "scalar_tensor":
        sizes, number = [], literal(operands[0])
    else:
        shape = operands_of(operands[0], "aten.empty_strided", "aten.empty.memory_format")[:1] or operands
        sizes, number = literal(shape[0]), int(name == "ones") if name in ("ones", "zeros") else literal(operands[1])
    _require(isinstance(sizes, list) and isinstance(number, int | float) and number in (0, 1, -math.inf))
    rows, columns = [1, 1, *map(extent, sizes)][-2:]
    return _Matrix(rows, columns, _Steps(lambda _: bool(number) if element == "i1" else number))


def _uniform(number: float) -> _Linear | _Steps:
    return _Linear(0, 0, number) if isinstance(number, int) else _Steps(lambda _: number)


def _compare(relation: Callable[[int, int], bool], difference: _Linear | _Steps) -> _Steps:
    """`relation(difference, 0)`"""
    row, column, offset = _as_linear(difference)
    _require(row == -column and abs(row) == 1)
    return _Steps(lambda distance: relation(row * distance + offset, 0), frozenset({-row * offset, 1 - row * offset}))


def _as_linear(elements: _Linear | _Steps) -> _Linear:
    if not isinstance(elements, _Linear):
        raise _UnknownError
    return elements


def _as_steps(elements: _Linear | _Steps) -> _Steps:
    if isinstance(elements, _Steps):
        return elements
    _require(elements.row == elements.column == 0)
    return _Steps(lambda _: elements.offset)


def _broadcast(matrices: list[_Matrix]) -> tuple[Extent, Extent]:
    rows, columns = ({matrix[axis] for matrix in matrices} - {1} or {1} for axis in (0, 1))
    _require(len(rows) == len(columns) == 1)
    return rows.pop(), columns.pop()


def _sizes(value: Value) -> tuple[int | None, ...]:
    found = type_of(value)
    return () if found is None else found.sizes


def _element(value: Value) -> str:
    found = type_of(value)
    return "" if found is None else found.element


def _require(condition: object) -> None:
    if not condition:
        raise _UnknownError
