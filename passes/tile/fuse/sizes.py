"""The host's numbers as polynomials in the sizes of its arguments."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from math import prod

from trilith.dialect import plan
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import constant_of, emit, name_of, producer
from trilith.dialect.tile.signs import is_unsigned
from trilith.language.arithmetic import Expr, ceil_div, constant
from trilith.passes.tile.fuse.polynomials import Natural, Polynomial, Symbol

LINEAR = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}
_EQ = 0  # among the predicates of arith.cmpi


@dataclass(eq=False)
class Size(Natural):
    """A number that the host has, or can work out."""

    build: Callable[[], Expr]


def on_host(number: Polynomial) -> Expr:
    """Builds a polynomial in sizes as an index."""
    index = partial(constant, type_=ir.IndexType.get())
    terms = (prod((size.build() for size in sizes), start=index(each)) for sizes, each in number.terms.items())  # type: ignore[attr-defined]
    return sum(terms, index(0))


def is_size(number: Polynomial) -> bool:
    return all(isinstance(symbol, Size) for symbol in number.symbols)


class Sizes:
    """Sizes that the function asserts to be equal are one. It checks all its assertions before its first launch."""

    def __init__(self, block: ir.Block) -> None:
        self._unread: ir.Block | None = block  # Most functions have nothing to fuse, and are never asked about.
        self._symbols: dict[Hashable, Symbol] = {}
        self._equals: dict[Symbol, Polynomial] = {}
        self._known: dict[Value, Polynomial] = {}

    def of(self, number: Value) -> Polynomial:
        self._read_assertions()
        if number not in self._known:
            self._known[number] = self._evaluate(number)
        return self._known[number]

    def ceiling(self, number: Polynomial, divisor: int) -> Polynomial:
        if number.constant is not None:
            return Polynomial.of(-(-number.constant // divisor))
        size = Size(lambda: ceil_div(on_host(number), divisor))
        return number.over(divisor) or self._named(("ceiling", number, divisor), size)

    def shape(self, buffer: Value) -> list[Polynomial]:
        self._read_assertions()
        op, shape = producer(buffer), buffer.type.shape
        if isinstance(op, plan.Reshape) or (op is not None and name_of(op) == "memref.alloc"):
            dynamic = (self.of(size) for size in (op.sizes if isinstance(op, plan.Reshape) else op.operands))
        elif op is not None and name_of(op) == "memref.cast":
            return self.shape(op.operands[0])
        else:
            dynamic = (self._dimension(buffer, axis) for axis, size in enumerate(shape) if size < 0)
        return [next(dynamic) if size < 0 else Polynomial.of(size) for size in shape]

    def _read_assertions(self) -> None:
        block, self._unread = self._unread, None
        for op in () if block is None else block.operations:
            test = producer(op.operands[0]) if name_of(op) == "cf.assert" else None
            if test is not None and name_of(test) == "arith.cmpi" and test.attributes["predicate"].value == _EQ:
                self._equate(*map(self.of, test.operands))

    def _equate(self, left: Polynomial, right: Polynomial) -> None:
        for one, other in ((left, right), (right, left)):
            if symbol := next((each for each in one.symbols - other.symbols if one == each), None):
                self._equals[symbol] = other
                self._known.clear()
                return

    def _named(self, key: Hashable, new: Symbol) -> Polynomial:
        return self._resolved(self._symbols.setdefault(key, new))

    def _resolved(self, symbol: Symbol) -> Polynomial:
        return self._equals[symbol].substituted(self._resolved) if symbol in self._equals else Polynomial.of(symbol)

    def _dimension(self, buffer: Value, axis: int) -> Polynomial:
        def build() -> Expr:
            index = ir.IndexType.get()
            return Expr(emit("memref.dim", [buffer, constant(axis, index).value], [index]).result)

        return self._named((buffer, axis), Size(build))

    def _evaluate(self, number: Value) -> Polynomial:
        op = producer(number)
        name = "" if op is None else name_of(op)
        if (known := constant_of(number)) is not None:
            return Polynomial.of(int(known))
        if name in LINEAR:
            return Polynomial.of(LINEAR[name](*map(self.of, op.operands)))
        if name == "memref.dim" and (axis := constant_of(op.operands[1])) in range(op.operands[0].type.rank):
            return self.shape(op.operands[0])[int(axis or 0)]
        if name == "arith.divui" and (divisor := self.of(op.operands[1]).constant or 0) > 0:
            dividend = self.of(op.operands[0])
            return dividend.over(divisor) or self.ceiling(dividend - (divisor - 1), divisor)
        return self._named(number, Size(lambda: Expr(number)) if is_unsigned(number) else Symbol())
