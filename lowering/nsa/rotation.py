"""Rotary position encoding. A workgroup works out one token's angles, and applies them to all its heads.

An angle is a 64-bit fraction of a turn. Whole turns overflow and are gone, so it is as accurate at the millionth token
as at the first, and needs no table.
"""

import math

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32, integer
from trilith.language.arithmetic import Expr, lift, loop, where
from trilith.language.tiles import iota
from trilith.lowering.cuts import Cut
from trilith.lowering.host import Host, Workgroup, allocate, runtime_assert, size
from trilith.lowering.rules import lowers

_MOST_WARPS = 2  # Each works out the same angles.
_PAIRS_A_LANE = 32
_MOST_COLUMNS = 128
_WORD = 32
_TERMS = 7  # of each Taylor series, for f32's precision up to a quarter of a turn


@lowers(nsa.Rotate)
def rotate(op: nsa.Rotate, host: Host) -> list[Value]:
    return [_rotate(op, host, "nsa_rotation", op.x, direction=1)]


@lowers(nsa.RotateBackward)
def rotate_backward(op: nsa.RotateBackward, host: Host) -> list[Value]:
    return [_rotate(op, host, "nsa_rotation_backward", op.d_rotated, direction=-1)]


def _rotate(op: nsa.Rotating, host: Host, name: str, x: Value, direction: int) -> Value:
    if op.offsets is not None:
        sequences = size(x, 0) if op.cu_seqlens is None else size(op.cu_seqlens, 0) - 1
        runtime_assert(size(op.offsets, 0) == sequences, "'offsets' of nsa.rotate must have one for each sequence")
    heads, half = x.type.shape[2], x.type.shape[3] // 2
    result, tokens = allocate(x.type, [size(x, 0), size(x, 1)]), Cut(x, op.cu_seqlens, 1)
    columns, pairs_a_warp = min(next_power_of_two(half), _MOST_COLUMNS), host.target.lanes * _PAIRS_A_LANE
    rows = min(next_power_of_two(heads), _MOST_WARPS * pairs_a_warp // columns)
    warps, column_tiles = -(-rows * columns // pairs_a_warp), -(-half // columns)

    with host.kernel(name, Workgroup(warps), tokens.count * column_tiles) as kernel:
        token, column = tokens.piece(kernel, kernel.item // column_tiles), kernel.item % column_tiles * columns
        position = token.position.to(integer(64))
        if op.offsets is not None:
            position += kernel.buffer(op.offsets).read(token.sequence).to(integer(64))
        frequencies = _frequencies(iota((1, columns), 1) + column, half, op.theta)
        cos, sin = _cos_and_sin(frequencies * (position * direction))
        source, output = kernel.buffer(x, 2), kernel.buffer(result, 2)
        with loop(0, heads, rows) as head:
            places = [
                ([token.first, head, column], [1, rows, columns], {2: half} if half % columns else {}),
                ([token.first, head, column + half], [1, rows, columns], {}),
            ]
            first, second = (source.box(*place).load().to(f32()) for place in places)
            for place, turned in zip(places, (first * cos - second * sin, second * cos + first * sin), strict=True):
                output.box(*place).store(turned.to(output.element))
    return result


def _frequencies(pairs: Expr, count: int, theta: float) -> Expr:
    """The angle by which each of `count` pairs turns for one token, as a product over the bits of its number.

    The high bits come first, since a lane's columns have them in common.
    """
    product = lift(_fraction(1 / math.tau), integer(64)).broadcast(pairs.shape)
    for bit in reversed(range((count - 1).bit_length())):
        factor = _fraction(theta ** (-(1 << bit) / count))
        (high, low), (upper, lower) = (product >> _WORD, product & (1 << _WORD) - 1), divmod(factor, 1 << _WORD)
        scaled = high * upper + (high * lower >> _WORD) + (low * upper >> _WORD)
        product = where(pairs & 1 << bit != 0, scaled, product)
    return product


def _fraction(number: float) -> int:
    return min(round(number * 2**64), 2**64 - 1)


def _cos_and_sin(angles: Expr) -> tuple[Expr, Expr]:
    """Half a turn changes only their signs."""
    turns = (angles >> _WORD).to(integer(32))
    within_a_quarter = turns << 1
    sign = where((turns ^ within_a_quarter) < 0, -1.0, 1.0)
    radians = within_a_quarter.to(f32()) * (math.pi / 2**_WORD)
    square = radians * radians
    return sign * _series(square, 0), sign * radians * _series(square, 1)


def _series(square: Expr, first_power: int) -> Expr:
    total, *coefficients = ((-1) ** term / math.factorial(2 * term + first_power) for term in reversed(range(_TERMS)))
    result = lift(total)
    for coefficient in coefficients:
        result = result * square + coefficient
    return result
