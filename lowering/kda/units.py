"""Powers of two that keep the operands of a product within the range of their type.

A tile that is *in a unit* holds its true values divided by that power of two. This changes no bit of a result, unless
it prevents an overflow or an underflow.
"""

from dataclasses import dataclass
from functools import reduce as combine
from operator import add
from typing import overload

from trilith.dialect.scalars import f32, integer
from trilith.language.arithmetic import Expr, absolute, clamp, maximum, minimum, where
from trilith.language.tiles import reduce
from trilith.lowering.kda.staging import shared

_MANTISSA_BITS, _BIAS = 23, 127  # of f32
_LEAST_EXPONENT = -11  # of a row's peak in f16. Below it, most of the row would be subnormal.
_MOST_EXPONENT = 11  # Products of such a row with unit keys have a margin of 16 before they overflow.
_MIDDLE_EXPONENT = 5  # Such a row stays normal when a weak write shrinks it.
_STEP = 16  # Small rows are lifted by this many bits at a time, so that neighbours seldom differ.


@dataclass(frozen=True)
class Unit:
    """A power of two for each row of a tile, or one for all of it. The default is 1, and costs no instruction."""

    value: Expr | None = None

    @overload
    def __mul__(self, other: "Unit") -> "Unit": ...
    @overload
    def __mul__(self, other: Expr) -> Expr: ...
    def __mul__(self, other: "Unit | Expr") -> "Unit | Expr":
        if isinstance(other, Unit):
            return self if other.value is None else Unit(self * other.value)
        return other if self.value is None else other * self.value

    def __truediv__(self, other: "Unit") -> "Unit":
        return self * other.inverse

    @property
    def inverse(self) -> "Unit":
        if self.value is None:
            return self
        return Unit(((2 * _BIAS << _MANTISSA_BITS) - self.value.bitcast(integer(32))).bitcast(f32()))


def peak(*tiles: Expr, axis: int = 1) -> Expr:
    """The largest magnitude in each row, or with `axis` 0 in each column, in f32. NaN is passed over."""
    return reduce(combine(maximum, (absolute(each.to(f32())) for each in tiles)), "max", axis)


def magnitude(*tiles: Expr) -> Expr:
    """The sum of the magnitudes in each row, which bounds its peak. Chips add faster than they compare."""
    return reduce(combine(add, (absolute(each.to(f32())) for each in tiles)), "sum")


def largest(column: Expr) -> Expr:
    """Of all the rows, which several warps may hold."""
    return reduce(shared(column).T.load(), "max")


def power_of_two(size: Expr) -> Expr:
    """The largest that is at most `size`, among those whose inverse is a normal number too."""
    return _power(clamp(_exponent(size), 1 - _BIAS, _BIAS - 1))


def unit_for_f16(least: Expr, most: Expr) -> Unit:
    """For rows that have peaks from `least` to `most`. It is 1 where f16 serves them as they are."""
    shortfall = maximum(_LEAST_EXPONENT - _exponent(least), 0)
    lifted = maximum(0 - ((shortfall + (_STEP - 1)) & -_STEP), -7 * _STEP)
    return Unit(_power(maximum(lifted, _exponent(most) - _MOST_EXPONENT)))


def middle_of_f16(size: Expr, least: Expr) -> Unit:
    """Lifts a small peak to the middle of f16's range, but to no unit below `least`, and lowers a large one."""
    power = power_of_two(size)
    lifted = minimum(maximum(power * 2.0**-_MIDDLE_EXPONENT, least), 1.0)
    return Unit(maximum(lifted, power * 2.0**-_MOST_EXPONENT))


def top_of_f16(size: Expr, least: float = 2.0**-126) -> Unit:
    """The unit, of at least `least`, that takes a peak of this size to the top of f16's range."""
    return Unit(maximum(power_of_two(size) * 2.0**-14, least))


def unit_outside(size: Expr, least: float, most: float) -> Expr:
    """1 for a size of zero or within those bounds. Any other is from 1 to 2 in this unit."""
    return where((size > most) | ((size > 0.0) & (size < least)), power_of_two(size), 1.0)


def _exponent(size: Expr) -> Expr:
    return (size.bitcast(integer(32)) >> _MANTISSA_BITS) - _BIAS


def _power(exponent: Expr) -> Expr:
    return (exponent + _BIAS << _MANTISSA_BITS).bitcast(f32())
