"""Sorting survivals, largest first: a tile within one workgroup, and any number of tiles by merging."""

from collections.abc import Sequence

from trilith.dialect.definition import Value
from trilith.language.arithmetic import Expr, Variable, ceil_div, lift, loop, maximum, minimum, where
from trilith.language.tiles import Buffer, Shared, full, iota, pick, reshape
from trilith.lowering.dspark.buffers import as_column, workspace
from trilith.lowering.host import Host, Workgroup, index, size

WORKGROUP = Workgroup(8)
SHAPE = ROWS, COLUMNS = WORKGROUP.warps, 128  # a row for each warp
TILE = ROWS * COLUMNS

_MERGED = 256  # elements, by one workgroup
_WAYS = 8  # runs that are searched at once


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


def merge_tiles(host: Host, tiles: Value) -> Value:
    """The sorted `tiles` in one order. Each element searches every other run, so many tiles take two passes."""
    count, element = size(tiles, 0), tiles.type.element_type
    few, many = where(count <= _WAYS, count, 0), where(count <= _WAYS, 0, count)
    merged, runs = workspace(element, count, *SHAPE), workspace(element, many, *SHAPE)
    _merge_runs(host, tiles, merged, few, TILE, index(_WAYS))
    _merge_runs(host, tiles, runs, many, TILE, index(_WAYS))
    _merge_runs(host, runs, merged, many, TILE * _WAYS, ceil_div(many, _WAYS))
    return merged


def _merge_runs(host: Host, source: Value, merged: Value, tiles: Expr, length: int, ways: Expr) -> None:
    """Makes one run of each `ways` runs of `length`. An element's place is the sum of its places in each."""
    column = as_column(source)
    with host.kernel("schedule_merge", WORKGROUP, tiles * (TILE // _MERGED)) as kernel:
        ordered, start, joined = kernel.buffer(column), kernel.item * _MERGED, kernel.number(ways)
        values, own = ordered.box([start, 0], [_MERGED, 1]).load(), start // length
        first = own - own % joined
        place = Variable(iota((_MERGED, 1), 0) + (first * length + start % length))
        with loop(first, first + joined, _WAYS, carry=[place]) as run:
            runs = [run + step for step in range(_WAYS)]
            for other, count in zip(runs, count_ahead(ordered, length, runs, values, own), strict=True):
                place.set(place + where(other == own, 0, count))
        kernel.buffer(merged, 3).scatter(place, values)


def count_ahead(ordered: Buffer, length: int, runs: Sequence[Expr], values: Expr, own: Expr) -> list[Expr]:
    """How many in each of the `runs` come before `values` of the run `own`. Equals do in earlier runs only.

    The bisections take turns, so that their loads wait together.
    """
    places = [Variable(full((values.shape[0], 1), run * length)) for run in runs]
    with loop(0, length.bit_length(), carry=places) as level:
        step = maximum(lift(length // 2) >> level, 1)
        probes = [ordered.gather(place + (step - 1), 0, 1) for place in places]
        for run, place, probe in zip(runs, places, probes, strict=True):
            place.set(where((probe > values) | (probe == values) & (run < own), place + step, place))
    return [place - run * length for place, run in zip(places, runs, strict=True)]
