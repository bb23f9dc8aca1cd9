"""Lower triangles of a chunk's tokens, and the inverse that solves for what they do to each other."""

from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import log2
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info
from trilith.language.arithmetic import Expr, where
from trilith.language.tiles import Multiplier, concat, full, iota, part
from trilith.lowering.kda.decay import columns_before, row_numbers
from trilith.lowering.kda.runs import BLOCK, BLOCKS, block_numbers
from trilith.lowering.kda.schedules import PrepareSchedule
from trilith.lowering.kda.staging import shared


def below_diagonal(tile: Expr, inclusive: bool = False) -> Expr:
    return where(columns_before(row_numbers() + int(inclusive)), tile, 0.0)


def unit_inverse(schedule: PrepareSchedule, lower: Expr, element: ir.Type) -> Expr:
    """(I - lower)^-1, by doubling the diagonal blocks that are inverted. Unlike a power series, nothing in it grows."""
    multiply, whole = schedule.multiply, shared(lower.to(element))
    inverse = (
        _inverted_blocks(schedule.block_multiply, lower, element) if schedule.in_blocks else _inverted_pairs(lower)
    )
    for power in range(log2(BLOCK) if schedule.in_blocks else 1, log2(CHUNK)):
        blocks = inverse.to(element)
        product, right = multiply(blocks, whole), shared(blocks)
        inverse = multiply(_corners(product.wait(), power, element), right, inverse).wait()
    if not element_info(element).native_mma:
        return inverse
    rounded = inverse.to(element)  # One Newton step takes out what the rounded operands have put in.
    widened = rounded.to(inverse.element)
    product, right = multiply(rounded, whole, _identity(CHUNK) - widened), shared(rounded)
    return multiply(product.wait().to(element), right, widened).wait()


def _identity(columns: int) -> Expr:
    """Here and below, a tile with fewer columns than rows holds the blocks on a diagonal."""
    apart = iota((CHUNK, columns), 1) ^ row_numbers() % columns  # Most bits of that are known for each register.
    return where(apart == 0, 1.0, 0.0)


def _are_neighbours(columns: int, power: int) -> Expr:
    """Whether a row and a column lie in the two blocks of 2^power that make up one of twice the size."""
    return iota((CHUNK, columns), 1) >> power == row_numbers() % columns >> power ^ 1


def _block_columns(tile: Expr) -> list[Expr]:
    return [part(tile, (0, first), (CHUNK, BLOCK)) for first in range(0, CHUNK, BLOCK)]


def _corners(tile: Expr, power: int, element: ir.Type) -> Expr:
    """Of a lower triangle, what lies between two neighbouring blocks of 2^power."""
    if 1 << power < BLOCK:
        return where(_are_neighbours(tile.shape[1], power), tile, 0.0).to(element)
    corners, rows = [], row_numbers() >> power
    for block, columns in enumerate(_block_columns(tile)):  # Whole registers are chosen, or known to be zero.
        own = block * BLOCK >> power
        zeros = full((CHUNK, BLOCK), 0.0).to(element)
        corners.append(zeros if own % 2 else where(rows == own + 1, columns.to(element), zeros))
    return concat(corners)


def _inverted_pairs(lower: Expr) -> Expr:
    return where(_are_neighbours(lower.shape[1], 0), lower, _identity(lower.shape[1]))


def _inverted_blocks(multiply: Multiplier, lower: Expr, element: ir.Type) -> Expr:
    """Each warp inverts its own."""
    own, (diagonal, *others) = block_numbers(), _block_columns(lower)
    for block, other in enumerate(others, 1):
        diagonal = where(own == block, other, diagonal)
    inverse, whole = _inverted_pairs(diagonal), shared(diagonal.to(element))
    for power in range(1, log2(BLOCK)):
        blocks = inverse.to(element)
        left = _corners(multiply.blockwise(blocks, whole), power, element)
        inverse = multiply.blockwise(left, shared(blocks), inverse)
    return concat([where(own == block, inverse, 0.0) for block in range(BLOCKS)])
