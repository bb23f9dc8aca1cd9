"""The workspace that holds one slab's partials."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import gcd

from trilith.dialect.definition import Value
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, f32
from trilith.language.arithmetic import Expr, ceil_div, fma, loop
from trilith.language.tiles import concat, convert, full, iota, part, reshape
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate
from trilith.lowering.nsa.branch import Heads, Rows
from trilith.lowering.nsa.keys_outermost.choosers import Choosers
from trilith.lowering.nsa.keys_outermost.slabs import Slabs
from trilith.lowering.nsa.keys_outermost.visits import Visit

_MERGING_WARPS = 4
_MERGED_TILES = 4  # by one workgroup


def _interleaved(tile: Expr, run: int, ways: int) -> Expr:
    """Each row cut into `ways` parts, which then take turns to give `run` columns."""
    rows, columns = tile.shape[0], tile.shape[1] // ways
    parts = [part(tile, (0, way * columns), (rows, columns)) for way in range(ways)]
    return reshape(concat([reshape(each, (rows * columns // run, run)) for each in parts]), (rows, columns * ways))


def _in_order(tile: Expr, run: int, ways: int) -> Expr:
    """Undoes `_interleaved`."""
    rows, columns = tile.shape[0], tile.shape[1] // ways
    turns = reshape(tile, (rows * columns // run, run * ways))
    return concat([reshape(part(turns, (0, way * run), (turns.shape[0], run)), (rows, columns)) for way in range(ways)])


def by_place(slabs: Slabs, heads: Heads, width: int, element: ir.Type) -> Value:
    """A buffer with a row for each head at each place."""
    shape = [ir.ShapedType.get_dynamic_size(), heads.group_size, width]
    return allocate(ir.MemRefType.get(shape, element), [slabs.places])


class Partials:
    """They lie in the order of the places, so that a chunk writes one range and the merge gathers.

    A product leaves a thread runs of only `run` columns. Interleaved, those make whole vectors within the thread.
    """

    def __init__(self, heads: Heads, slabs: Slabs, choosers: Choosers, width: int, run: int) -> None:
        self._heads, self._slabs, self._choosers, self._width, self._run = heads, slabs, choosers, width, run
        self._buffer, self._vector = (
            by_place(slabs, heads, width, slabs.element),
            VECTOR_BYTES // element_bytes(slabs.element),
        )

    def store(self, visit: Visit, tile: Expr) -> None:
        tile = tile.to(self._slabs.element)
        tile = _interleaved(tile, self._run, self._vector // self._run) if self._run else convert(tile)
        visit.places.vectors(visit.kernel.buffer(self._buffer), self._width).store(tile)

    @contextmanager
    def merging(self, name: str, host: Host) -> Iterator[tuple[KernelScope, Rows, list[Expr]]]:
        """A kernel for each slab, in which a thread takes one vector of each of a query's partials.

        The `with` block gets some queries, and for each slot their rows in the workspace: negative for a skipped entry.
        """
        heads, slabs = self._heads, self._slabs
        span_tokens, threads = slabs.division.span_tokens, _MERGING_WARPS * host.target.lanes
        count = min(threads * self._vector // self._width, span_tokens * gcd(heads.group_size, threads))
        workgroup = Workgroup(warps=max(count * self._width // (self._vector * host.target.lanes), 1))
        tile_heads = gcd(heads.group_size, count)
        tokens, head_tiles = count // tile_heads, heads.group_size // tile_heads
        parts = max(span_tokens * heads.group_size // (count * _MERGED_TILES), 1)
        with (
            host.kernel(name, workgroup, slabs.items * parts) as kernel,
            slabs.entering(kernel, item := kernel.item // parts) as (span, group),
            loop(kernel.item % parts, ceil_div(span.stop - span.first, tokens) * head_tiles, parts) as tile,
        ):
            token, head, row = tile // head_tiles * tokens, tile % head_tiles * tile_heads, iota((count, 1), 0)
            rows = Rows(span.first + token, tokens, group * heads.group_size + head, tile_heads, {0: span.stop})
            lists = item * span_tokens + token + row // tile_heads
            together = kernel.buffer(self._choosers.places, 2).gather(lists, 0, self._choosers.columns)
            places = [part(together, (0, slot), (count, 1)) for slot in range(len(slabs.division.slots))]
            yield kernel, rows, [place * heads.group_size + head + row % tile_heads for place in places]

    def load(self, kernel: KernelScope, rows: list[Expr]) -> list[Expr]:
        """For `sum`. A negative row reads as zeros."""
        buffer = kernel.buffer(self._buffer, 2)
        return [buffer.gather(each, 0, self._width) for each in rows]

    def sum(self, loaded: list[Expr], weights: list[Expr] | None = None) -> Expr:
        total = full((loaded[0].shape[0], self._width), 0.0)
        for slot, partial in enumerate(loaded):
            total = fma(partial.to(f32()), weights[slot], total) if weights else total + partial.to(f32())
        return _in_order(total, self._run, self._vector // self._run) if self._run else total
