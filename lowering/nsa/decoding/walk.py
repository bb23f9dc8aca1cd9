"""One workgroup's walk over its share of a branch's keys, wherever their pages lie."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.nsa.decoding import Paged
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, Operand, ceil_div, loop, maximum, minimum, where
from trilith.language.tiles import Box, Buffer, Shared, iota
from trilith.lowering.host import KernelScope
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.decoding.partials import Partials
from trilith.lowering.nsa.decoding.requests import MISSING, Requests, cache_rows
from trilith.lowering.nsa.decoding.schedules import Schedule
from trilith.lowering.nsa.softmax import HIDDEN, OnlineSoftmax
from trilith.lowering.nsa.streams import stream
from trilith.lowering.products import WARP_ROWS


@dataclass(frozen=True)
class Route:
    """The tiles of keys that a query sees. Keys are numbered within their request."""

    keys: Value  # the caches that hold them
    values: Value
    tiles: Expr
    span: Callable[[Expr], tuple[Expr, Expr]]  # of a tile, or a column of them: its first key, and the visible end
    step: int = 1  # from one key of a tile to the next


def head_tiles(heads: Heads) -> int:
    """How many workgroups it takes to cover a group's heads."""
    return -(-heads.group_size // WARP_ROWS)


class Walker:
    """Serves one token and up to 16 heads of one group. `unit` numbers those choices."""

    def __init__(self, kernel: KernelScope, op: Paged, heads: Heads, schedule: Schedule, unit: Expr) -> None:
        self._kernel, self._heads, self._schedule, self._scale = kernel, heads, schedule, op.scale
        self._requests, tiles = Requests(kernel, op), head_tiles(heads)
        self.row, self.group = unit // (heads.groups * tiles), unit // tiles % heads.groups
        self.head_tile = unit % tiles
        self._request, self.position, self._page_count = self._requests.locate(self.row)
        self._query = self.box(kernel.buffer(op.q, 2), [0], [schedule.key_width])

    def box(self, buffer: Buffer, origins: list[Operand], extents: list[int], between: Sequence[Expr] = ()) -> Box:
        """Of a buffer whose axes start with rows and heads. `between` has a place on each axis that parts those two."""
        first, outer = self.group * self._heads.group_size, [self.row, *between]
        limits = {len(outer): first + self._heads.group_size} if self._heads.group_size % WARP_ROWS else {}
        head = first + self.head_tile * WARP_ROWS
        return buffer.box([*outer, head, *origins], [*[1] * len(outer), WARP_ROWS, *extents], limits)

    def walk(
        self, route: Route, split: Expr, splits: Expr, on_products: Callable[[Expr, Expr], None] | None = None
    ) -> OnlineSoftmax:
        """Attends to every `splits`th tile. The rows of several are listed at once, so that copies can run ahead."""
        kernel, schedule, element = self._kernel, self._schedule, self._heads.element
        count, listed = schedule.tuning.keys, schedule.tuning.listed_tiles
        caches = [kernel.buffer(cache, 2) for cache in (route.keys, route.values)]
        widths = schedule.key_width, schedule.value_width
        keys, values = rings = [stream(schedule.tuning.depth, (count, width), element) for width in widths]
        query = Shared.allocate((WARP_ROWS, schedule.key_width), element)
        rows = Shared.allocate((listed * count, 1), integer(32))
        exchange = Shared.allocate((WARP_ROWS, count), ir.F32Type.get())  # Every warp needs every score.

        softmax = OnlineSoftmax(WARP_ROWS, schedule.value_width, self._scale)
        turns = ceil_div(route.tiles - split, splits)
        # With one trip for certain, addresses are worked out while the request's length is on its way.
        with loop(0, maximum(turns, 1), listed, carry=softmax.state) as done:
            first, coming = split + done * splits, self._query.load()  # The wait for the page table hides this load.
            rows.store(self._rows(route, first, splits))
            query.store(coming)
            with loop(0, minimum(turns - done, listed), carry=softmax.state) as turn:
                for ring, cache, width in zip(rings, caches, widths, strict=True):
                    ring.fill(cache.listed_box(rows, [turn * count, self.group, 0], [count, 1, width]))
                products = schedule.multiply(query, keys.consume().T).wait()
                if on_products is not None:
                    on_products(first + turn * splits, products)
                read = rows.lookup(turn * count + iota((1, count), 1))
                exchange.store(where(read >= 0, softmax.scores(products), where(read == MISSING, math.nan, HIDDEN)))
                held = values.consume()
                keys.release()  # One barrier serves these three steps.
                weights = softmax.weights(exchange.load(), element)
                softmax.weighted.set(schedule.multiply(weights, held, softmax.weighted).wait())
                values.release()
        return softmax

    def leave(self, softmax: OnlineSoftmax, partials: Partials, split: Expr) -> None:
        kernel, attention = self._kernel, softmax.weighted * softmax.normaliser()
        self.box(kernel.buffer(partials.attention), [split, 0], [1, attention.shape[1]]).store(attention)
        self.box(kernel.buffer(partials.lse), [split], [1]).store(softmax.lse())

    def _rows(self, route: Route, first: Expr, splits: Expr) -> Expr:
        """Where the tiles' keys lie. A hidden one is not read: it may be a stale NaN, which no weight of 0 cancels."""
        tuning, rows_a_page = self._schedule.tuning, route.keys.type.shape[1]
        places = iota((tuning.listed_tiles * tuning.keys, 1), 0)
        start, stop = route.span(first + places // tuning.keys * splits)
        numbers = start + places % tuning.keys * route.step
        pages = self._requests.pages(self._request, numbers // rows_a_page)
        return where(numbers < stop, cache_rows(pages, self._page_count, numbers % rows_a_page, rows_a_page), -1)
