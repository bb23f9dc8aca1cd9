"""Lower triangles of a chunk's tokens, and the inverse that solves for what they do to each other."""

from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import log2
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info
from trilith.language.arithmetic import Expr, where
from trilith.language.tiles import Multiplier, iota, rematerialize
from trilith.lowering.kda.decay import SQUARE, columns_before, row_numbers
from trilith.lowering.kda.staging import shared


def _identity() -> Expr:
    return where(iota(SQUARE, 1) ^ row_numbers() == 0, 1.0, 0.0)  # Most bits of that are known for each register.


def _are_neighbours(power: int) -> Expr:
    """Whether a row and a column lie in the two blocks of 2^power that make up one of twice the size."""
    return iota(SQUARE, 1) >> power == row_numbers() >> power ^ 1


def below_diagonal(tile: Expr, inclusive: bool = False) -> Expr:
    return where(columns_before(row_numbers() + int(inclusive)), tile, 0.0)


def unit_inverse(multiply: Multiplier, lower: Expr, element: ir.Type) -> Expr:
    """(I - lower)^-1, by doubling the diagonal blocks that are inverted. Unlike a power series, nothing in it grows."""
    inverse, whole = where(_are_neighbours(0), lower, _identity()), shared(lower.to(element))
    for power in range(1, log2(CHUNK)):
        blocks = inverse.to(element)
        product, right = multiply(blocks, whole), shared(blocks)
        left = where(_are_neighbours(power), product.wait(), 0.0).to(element)
        inverse = multiply(left, right, inverse).wait()
    if not element_info(element).native_mma:
        return inverse
    rematerialize()  # or the identity would be kept since its first use
    rounded = inverse.to(element)  # One Newton step takes out what the rounded operands have put in.
    widened = rounded.to(inverse.element)
    product, right = multiply(rounded, whole, _identity() - widened), shared(rounded)
    return multiply(product.wait().to(element), right, widened).wait()
