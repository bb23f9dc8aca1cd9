"""A launched kernel's numbers as polynomials, and what its boxes cover over the whole launch.

Bodies take their workgroup's number apart with `//` and `%`. Here that number is written in a mixed radix, whose
*digits* run independently through their ranges, as the counters of loops do. A division splits a digit in two.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations
from math import prod
from typing import NamedTuple

from trilith.dialect import tile
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.strides import grouped
from trilith.dialect.structure import ancestors, constant_of, name_of, producer, walk
from trilith.passes.rewriting import LOOP_BOUNDS, blocks_of, is_control_flow, is_loop
from trilith.passes.tile.fuse.polynomials import ONE, ZERO, Natural, Polynomial, Symbol, Term
from trilith.passes.tile.fuse.sizes import LINEAR, Sizes, is_size

_DIVISIONS = ("arith.divui", "arith.remui")


@dataclass(eq=False)
class Digit(Natural):
    count: Polynomial  # of its values
    parts: Polynomial | None = None  # what it has been split into


class Interval(NamedTuple):
    start: Polynomial
    stop: Polynomial


class Coverage(NamedTuple):
    """A launch reaches each element within these intervals, one for each axis, `repeats` times. It reaches no other."""

    intervals: list[Interval]
    repeats: Polynomial


def digits_of(number: Polynomial) -> set[Digit]:
    return {symbol for symbol in number.symbols if isinstance(symbol, Digit)}


def lies_below(number: Polynomial, bound: Polynomial) -> bool:
    """Whether `0 <= number < bound`, whatever the digits."""
    largest = number.substituted(lambda symbol: symbol.count - 1 if isinstance(symbol, Digit) else symbol)
    return number.is_natural and (bound - largest - 1).is_natural


def in_radix(unit: Polynomial, steps: Iterable[tuple[Polynomial, Polynomial]]) -> list[Polynomial] | None:
    """If runs of `unit`, moved by each (stride, count), fill an interval once: the length after each step."""
    left, lengths = [(stride, count) for stride, count in steps if count != 1], [unit]
    while left:
        if (step := next((each for each in left if each[0] == lengths[-1]), None)) is None:
            return None
        left.remove(step)
        lengths.append(step[0] * step[1])
    return lengths


class Indices:
    """Of a kernel, for one launch."""

    def __init__(self, kernel: tile.Kernel, blocks: Value, passed: Sequence[Value], sizes: Sizes) -> None:
        self.sizes, self._passed = sizes, dict(zip(kernel.block.arguments, passed, strict=True))
        self._item, self._known = _digit(sizes.of(blocks)), dict[Value, Polynomial]()
        for op in walk(kernel):  # After these, no digit is split.
            if name_of(op) in _DIVISIONS and isinstance(op.results[0].type, ir.IntegerType):
                self.of(op.results[0])

    def shape(self, buffer: Value) -> list[Polynomial]:
        """The sizes of one of the kernel's buffers."""
        if not isinstance(merge := producer(buffer), tile.Merge):
            return self.sizes.shape(self._passed[buffer])
        sizes = self.shape(merge.source)
        return [prod((sizes[axis] for axis in axes), start=ONE) for axes in grouped(merge.groups)]

    def of(self, number: Value) -> Polynomial:
        if number not in self._known:
            self._known[number] = self._evaluate(number)
        return _in_parts(self._known[number])

    def coverage(self, access: ir.OpView, view: tile.View) -> Coverage | None:
        """None unless it can be proved."""
        around = [op for op in ancestors(access) if is_control_flow(op)]
        counters = [self.of(blocks_of(op)[0].arguments[0]) - self.of(op.operands[0]) for op in around if is_loop(op)]
        if len(counters) < len(around) or not all(each.is_natural for each in counters) or view.rows is not None:
            return None
        unused = {digit for each in (_in_parts(self._item), *counters) for digit in digits_of(each)}
        intervals, limits = [], dict(zip(view.limited, map(self.of, view.limits), strict=True))
        for axis, size in enumerate(self.shape(view.buffer)):
            origin = self.of(view.origins[axis])
            interval = self._interval(origin, view.extents[axis], size, limits.get(axis))
            if interval is None or not digits_of(origin) <= unused:
                return None
            unused -= digits_of(origin)
            intervals.append(interval)
        return Coverage(intervals, prod((digit.count for digit in unused), start=ONE))

    def _interval(self, origin: Polynomial, extent: int, size: Polynomial, limit: Polynomial | None) -> Interval | None:
        if limit is not None:
            inner = digits_of(limit - origin)  # These move the box while its limit stays.
            start, lengths = _run(origin, extent, inner)
            if is_size(limit) and (size - limit).is_natural:
                size = limit
            elif lengths and (room := (limit - start).constant or 0) > 0 and (length := lengths[-1].constant):
                origin, extent = start, min(length, room)
            else:
                return None
        start, lengths = _run(origin, extent, digits_of(origin))
        if lengths is None or not (is_size(start) and start.is_natural):
            return None
        if (size - start - lengths[-1]).is_natural:
            return Interval(start, start + lengths[-1])
        rounded = (self.sizes.ceiling(size - start, run) * run for each in lengths if (run := each.constant))
        is_cut = lengths[-1] in rounded or (start + lengths[-1] - size).is_natural
        return Interval(start, size) if is_cut and (size - start).is_natural else None

    def _evaluate(self, number: Value) -> Polynomial:
        if number in self._passed:
            return self.sizes.of(self._passed[number])
        if (op := producer(number)) is None:
            return self._counter(number.owner.owner) if number.arg_number == 0 else _unknown()
        if str(number.type) != "i32":
            return _unknown()
        match op:
            case tile.ProgramId():
                return self._item
            case tile.Size():
                return self.shape(op.buffer)[op.axis]
            case tile.Unsigned() | tile.Uniform():
                return self.of(op.value)
            case _ if name_of(op) in LINEAR:
                return Polynomial.of(LINEAR[name_of(op)](*map(self.of, op.operands)))
            case _ if name_of(op) == "arith.minsi":
                for least, other in permutations(map(self.of, op.operands)):
                    if is_size(other) and lies_below(least, other + 1):
                        return least
            case _ if name_of(op) in _DIVISIONS and (results := _divide(*map(self.of, op.operands))):
                return results[_DIVISIONS.index(name_of(op))]
        return _unknown() if (known := constant_of(number)) is None else Polynomial.of(int(known))

    def _counter(self, loop: ir.OpView) -> Polynomial:
        start, stop, step = map(self.of, list(loop.operands)[:LOOP_BOUNDS])
        if is_size(length := stop - start) and length.is_natural and (stride := step.constant or 0) > 0:
            return start + _digit(self.sizes.ceiling(length, stride)) * stride
        return _unknown()


def _run(origin: Polynomial, extent: int, digits: set[Digit]) -> tuple[Polynomial, list[Polynomial] | None]:
    """Where a box starts while these digits are 0, and `in_radix` for their steps."""
    steps = [(origin.split(digit)[0], digit.count) for digit in digits]
    return origin.substituted(lambda symbol: 0 if symbol in digits else symbol), in_radix(Polynomial.of(extent), steps)


def _unknown() -> Polynomial:
    return Polynomial.of(Symbol())


def _digit(count: Polynomial) -> Polynomial:
    return ZERO if count == 1 else Polynomial.of(Digit(count))


def _in_parts(number: Polynomial) -> Polynomial:
    def expand(symbol: Symbol) -> Term:
        return _in_parts(symbol.parts) if isinstance(symbol, Digit) and symbol.parts is not None else symbol

    return number.substituted(expand) if any(each.parts is not None for each in digits_of(number)) else number


def _divide(number: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial] | None:
    """The quotient and the remainder, if they are polynomials once a digit is split."""
    if not (number.is_natural and is_size(divisor)):
        return None
    quotient, rest = number.split(divisor)
    if rest == 0 or lies_below(rest, divisor):
        return quotient, rest
    for digit in digits_of(rest):
        low = divisor.over(rest.split(digit)[0])
        if low is not None and low != 1 and low != digit.count and (high := digit.count.over(low)) is not None:
            digit.parts = _digit(high) * low + _digit(low)
            return _divide(_in_parts(number), divisor)
    return None
