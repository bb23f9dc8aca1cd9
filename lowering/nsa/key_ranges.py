"""Which keys a query sees, where that is one range that moves with its position."""

from collections.abc import Callable
from dataclasses import dataclass

from trilith.dialect.nsa import Compressed
from trilith.language.arithmetic import Expr, maximum, minimum, where

Edge = Callable[[Expr], Expr]  # it never falls as its argument rises

_FAR = 2**30


@dataclass(frozen=True)
class KeyRange:
    first_key: Edge | None  # of a position; None for key 0
    stop_key: Edge
    longest: int | None = None


@dataclass(frozen=True)
class Reach(KeyRange):
    """A range that can also say which positions see a key."""

    first_position: Edge = lambda key: key
    stop_position: Edge | None = None  # None if all later ones do


def window(length: int) -> Reach:
    length = min(length, _FAR)
    return Reach(lambda p: p - (length - 1), lambda p: p + 1, length, stop_position=lambda key: key + length)


def entries(op: Compressed) -> Reach:
    """The compressed entries that end at or before the query."""
    length, stride = op.block_size, op.stride

    def count(position: Expr) -> Expr:
        return where(position < length - 1, 0, (position + (1 + stride - length)) // stride)

    return Reach(None, count, first_position=lambda entry: minimum(entry, _FAR // stride) * stride + (length - 1))


def local_parts(length: int, block_size: int) -> tuple[KeyRange, KeyRange, KeyRange]:
    """The query's own block with the one before it; block 0 unless it is among those; and the rest of the window."""

    def near(position: Expr) -> Expr:
        return maximum(maximum(position, 0) // block_size - 1, 0) * block_size

    return (
        KeyRange(near, lambda p: p + 1, 2 * block_size),
        KeyRange(None, lambda p: minimum(near(p), block_size), block_size),
        KeyRange(window(length).first_key, near, length - block_size - 1),
    )
