"""Moving elements along the rows of a tile by butterflies. A row must lie within one warp."""

from trilith.dialect.layout import bits_of, log2
from trilith.language.arithmetic import Expr, Operand, Variable, lift, loop, maximum, minimum, when, where
from trilith.language.tiles import iota, pick, reshape


def distances(values: Expr) -> tuple[int, ...]:
    """Of a row's butterflies, shortest first."""
    return bits_of(values.shape[1] - 1)


def _columns(values: Expr) -> Expr:
    return iota((values.shape[0], values.shape[1]), 1)


def partners(values: Expr, distance: int) -> tuple[Expr, Expr]:
    """Each element and its partner across the bit `distance` of its column: the left one, and the right one."""
    rows, columns = values.shape
    pairs = reshape(values, (rows * columns // distance, distance))
    left, right = (reshape(pick(pairs, 2, member, axis=0), (rows, columns)) for member in (0, 1))
    return left, right


def preceding(values: Expr, first: Operand) -> Expr:
    """Each element's neighbour on the left. The first column takes `first`."""
    found, last = lift(first).broadcast(values.shape), values
    for distance in distances(values):
        left, last = partners(last, distance)
        found = where(_columns(values) % (2 * distance) == distance, left, found)
    return found


def ascending(integers: Expr) -> Expr:
    """Each row sorted, by a bitonic network. Its stages share their code, and complement the runs that must descend."""
    values = Variable(integers)
    with loop(0, log2(values.shape[1]), carry=[values]) as stage:
        flips = -(_columns(values) >> stage + 1 & 1)
        values.set(values ^ flips)
        for distance in reversed(distances(values)):
            with when(lift(1) << stage >= distance, carry=[values]):
                left, right = partners(values, distance)
                values.set(where(_columns(values) & distance != 0, maximum(left, right), minimum(left, right)))
        values.set(values ^ flips)
    return values.snapshot()
