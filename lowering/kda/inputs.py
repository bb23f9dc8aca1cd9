"""The norm, the gate and beta's sigmoid as formulas on f32 tiles, for every kernel that fuses them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trilith.dialect import kda
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import (
    LOG2_E,
    Expr,
    Operand,
    Variable,
    exp,
    exp2,
    lift,
    log,
    loop,
    maximum,
    sigmoid,
    when,
    where,
)
from trilith.language.tiles import Multiplier, Shared, bound, full, iota, reduce, transpose
from trilith.lowering.host import KernelScope

_SHRINK = 2.0**-70  # after which the squares of any row have a finite sum
# Minimax polynomials for log(1 + x) / x from 0 to 1. Their relative errors are 3e-7 and 7e-5.
_LOG1P = 1.0, -0.4999818, 0.33284062, -0.24536852, 0.17847163, -0.10902217, 0.044986054, -0.0087787731
_ROUGH_LOG1P = 1.0, -0.49777434, 0.30922368, -0.16136092, 0.043105007


def softplus(x: Expr, rough: bool = False, unit: float = 1.0) -> Expr:
    """Both `x` and the result are in units of 1 / `unit`. A `rough` one serves results of 16 bits.

    A slow decay is the log of barely more than 1, where the hardware's log has no relative accuracy.
    """
    small = exp2(abs(x) * (-LOG2_E / unit))
    *lower, top = (unit * each for each in (_ROUGH_LOG1P if rough else _LOG1P))
    series = lift(top)
    for coefficient in reversed(lower):
        series = series * small + coefficient
    return series * small + maximum(x, 0.0)


def squares(*parts: Expr, factor: float = 1) -> Expr:
    """Each row's sum of them, over all the parts, each of which is first multiplied by `factor`."""
    first, *others = (part.to(f32()) * factor for part in parts)
    return reduce(sum((each * each for each in others), first * first), "sum")


def squares_by_product(multiply: Multiplier, rows: Expr, copy: Shared | None = None) -> Expr:
    """`squares`, from the diagonal of the rows' products with each other. A `copy` spares moving registers."""
    products = multiply.diagonal_blocks(rows, transpose(rows) if copy is None else copy.T)
    count, block = products.shape
    is_diagonal = iota((count, block), 1) ^ iota((count, block), 0) % block == 0
    return reduce(where(is_diagonal, products, 0.0), "sum")


def inverse_norm(*parts: Expr) -> Expr:
    """Of rows that each lie in one warp. Their squares seldom overflow, so what that needs stands in a branch."""
    total = squares(*parts)
    result = Variable(inverse_root(total + kda.NORM_EPSILON))
    if not element_info(parts[0].element).lacks_range:
        with when(bound(total == math.inf), carry=[result]):
            result.set(_unless_overflown(total, result, squares(*parts, factor=_SHRINK)))
    return result.snapshot()


def inverse_norm_by_product(multiply: Multiplier, rows: Expr, total: Expr) -> Expr:
    """`total` is the rows' `squares`. This is for a rare branch, where it takes few registers."""
    inverse = inverse_root(total + kda.NORM_EPSILON)
    if element_info(rows.element).lacks_range:
        return inverse
    return _unless_overflown(total, inverse, squares_by_product(multiply, rows * _SHRINK))


def inverse_norm_in_steps(rows: int, width: int, step: int, load: Callable[[Expr], Expr]) -> Expr:
    """`load` gives the `step` columns from one on."""
    total, shrunk = (Variable(full((rows, 1), 0.0)) for _ in range(2))
    with loop(0, width, step, carry=[total, shrunk]) as column:
        x = load(column)
        total.set(total + squares(x))
        shrunk.set(shrunk + squares(x, factor=_SHRINK))
    inverse = inverse_root(total + kda.NORM_EPSILON)
    return inverse if element_info(x.element).lacks_range else _unless_overflown(total, inverse, shrunk)


def _unless_overflown(total: Expr, inverse: Expr, shrunk: Expr) -> Expr:
    return where(total == math.inf, inverse_root(shrunk) * _SHRINK, inverse)


def normalized(x: Expr) -> Expr:
    return x.to(f32()) * inverse_norm(x)


def inverse_root(x: Expr) -> Expr:
    return exp2(log(x) * (-0.5 * LOG2_E))


def strength(beta: Expr, form: str) -> Expr:
    factor = kda.BETA_FACTORS[form]
    return beta.to(f32()) if factor is None else sigmoid(beta.to(f32())) * factor


@dataclass(frozen=True)
class Gates:
    """The gate of an op with the fields of `kda.gate`, for one value head."""

    kernel: KernelScope
    op: Any
    head: Expr

    @property
    def least(self) -> float:
        """No log decay is below this."""
        return float(self.op.lower_bound) if self.op.gate_form == "bounded" else -math.inf

    def rate(self) -> Expr:
        if self.op.a_log is None:
            return lift(1.0)
        return exp(self.kernel.buffer(self.op.a_log).read(self.head).to(f32()))

    def biased(self, g: Expr, column: Operand) -> Expr:
        """`g` has a channel in each column, from `column` on, unless the head has just one."""
        if self.op.dt_bias is None:
            return g.to(f32())
        if self.op.g.type.rank == len(kda.ROWS):
            return g.to(f32()) + self.kernel.buffer(self.op.dt_bias).read(self.head).to(f32())
        first = self.head * self.op.g.type.shape[3] + column
        return g.to(f32()) + self.kernel.buffer(self.op.dt_bias).box([first], [g.shape[1]]).load().to(f32())

    def log_decays(self, g: Expr, column: Operand, unit: float = 1.0, rough: bool = False) -> Expr:
        """Natural logs, times `unit`. Rows and columns that only pad `g` do not come out as zeros."""
        return self.formula(g.shape[1], column, unit, rough)(g)

    def formula(self, width: int, column: Operand, unit: float, rough: bool = False) -> Callable[[Expr], Expr]:
        """That of `log_decays`. Its parameters are loaded here, which may be ahead of a wait for the gates."""
        if self.op.gate_form not in ("bounded", "softplus"):
            return lambda g: self.biased(g, column) * unit
        rate, bias = self.rate(), self.biased(full((1, width), -0.0), column)
        if self.op.gate_form == "softplus":
            return lambda g: softplus(g.to(f32()) * LOG2_E + bias * LOG2_E, rough, LOG2_E) * (rate * (-unit / LOG2_E))
        slope, inverse = rate * -LOG2_E, 1 / (self.least * unit)
        return lambda g: 1.0 / (exp2(g.to(f32()) * slope + bias * slope) * inverse + inverse)
