"""Sorting survivals, largest first: a tile within one workgroup, and any number of tiles by merging."""

from trilith.dialect.arithmetic import Expr, Variable, loop, maximum, minimum, where
from trilith.dialect.definition import Value
from trilith.dialect.tile.builder import Shared, full, iota, pick, reshape
from trilith.lowering.dspark.buffers import as_column, workspace
from trilith.lowering.host import Host, Workgroup, size

WORKGROUP = Workgroup(8)
SHAPE = ROWS, COLUMNS = WORKGROUP.warps, 128  # a row for each warp
TILE = ROWS * COLUMNS

_MERGED, _SEARCHES_IN_FLIGHT = 256, 4


def sort_tile(values: Expr) -> Expr:
    """A bitonic network. Its few steps between rows run on the transpose, where they too stay within a warp."""
    for run in _powers_below(2 * TILE)[1:]:
        if run > COLUMNS:
            across = _merge(_transposed(values), run // COLUMNS, run // COLUMNS, alternate=run < TILE)
            values = _transposed(across)
        values = _merge(values, min(run, COLUMNS), run, alternate=run < TILE)
    return values


def _powers_below(limit: int) -> list[int]:
    return [1 << bit for bit in range(limit.bit_length() - 1)]


def _transposed(values: Expr) -> Expr:
    shared = Shared.allocate((values.shape[0], values.shape[1]), values.element)
    shared.store(values)
    return shared.T.load()


def _merge(values: Expr, span: int, run: int, alternate: bool) -> Expr:
    """Orders each `span` elements of a bitonic sequence. With `alternate`, every other `run` of them ascends."""
    rows, columns = values.shape
    for distance in reversed(_powers_below(span)):
        pairs = reshape(values, (TILE // distance, distance))
        first, second, row = pick(pairs, 2, 0, axis=0), pick(pairs, 2, 1, axis=0), iota((TILE // distance, distance), 0)
        takes_less = (row ^ row // (run // distance) if alternate else row) & 1
        values = where(takes_less != 0, minimum(first, second), maximum(first, second))
    return reshape(values, (rows, columns))


def merge_tiles(host: Host, tiles: Value, pieces: Expr) -> Value:
    """One sorted vector from sorted `tiles`. An element's place is the sum of its places in each, found by bisection.

    `pieces` is the number of tiles, or zero to launch nothing.
    """
    merged, column = workspace(tiles.type.element_type, size(tiles, 0) * TILE), as_column(tiles)
    with host.kernel("schedule_merge", Workgroup(4), pieces * (TILE // _MERGED)) as kernel:
        source, own_tile = kernel.buffer(column), kernel.item // (TILE // _MERGED)
        values = source.box([kernel.item * _MERGED, 0], [_MERGED, 1]).load()

        def count_ahead(tile: Expr) -> Expr:
            """Equal values are ahead in earlier tiles only, which makes the places distinct."""
            count = full((_MERGED, 1), 0)
            for step in [*reversed(_powers_below(TILE)), 1]:
                probe = source.gather(count + (tile * TILE + (step - 1)), 0, 1)
                count = where(where(tile < own_tile, probe >= values, probe > values), count + step, count)
            return where(tile == own_tile, 0, count)

        place = Variable(iota((_MERGED, 1), 0) + kernel.item * _MERGED % TILE)
        with loop(0, kernel.number(pieces), _SEARCHES_IN_FLIGHT, carry=[place]) as first:
            for offset in range(_SEARCHES_IN_FLIGHT):
                place.set(place + count_ahead(first + offset))
        kernel.buffer(merged).scatter(place, values)
    return merged
