"""One workgroup's walk over its share of a branch's keys, wherever their pages lie."""

from collections.abc import Callable
from dataclasses import dataclass

from trilith.dialect.arithmetic import Expr, Operand, loop, where
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.nsa.decoding import PagedAttention
from trilith.dialect.scalars import integer
from trilith.dialect.tile.builder import Box, Buffer, Shared, iota
from trilith.lowering.host import KernelScope
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.decoding.partials import Partials
from trilith.lowering.nsa.decoding.requests import Requests
from trilith.lowering.nsa.decoding.schedules import Schedule
from trilith.lowering.nsa.softmax import HIDDEN, OnlineSoftmax
from trilith.lowering.products import WARP_ROWS

_UNSEEN = -(2**31)  # in place of a row


@dataclass(frozen=True)
class Route:
    """The tiles of keys that a query sees. Keys are numbered within their request."""

    keys: Value  # the caches that hold them
    values: Value
    tiles: Expr
    span: Callable[[Expr], tuple[Expr, Expr]]  # a tile's first key, and the end of those that are visible


def head_tiles(heads: Heads) -> int:
    """How many workgroups it takes to cover a group's heads."""
    return -(-heads.group_size // WARP_ROWS)


class Walker:
    """Serves one token and up to 16 heads of one group. `unit` numbers those choices."""

    def __init__(self, kernel: KernelScope, op: PagedAttention, heads: Heads, schedule: Schedule, unit: Expr) -> None:
        self._kernel, self._heads, self._schedule, self._scale = kernel, heads, schedule, op.scale
        self._requests, tiles = Requests(kernel, op), head_tiles(heads)
        self.row, self.group = unit // (heads.groups * tiles), unit // tiles % heads.groups
        self.head_tile = unit % tiles
        self._request, self.position = self._requests.locate(self.row)
        self._query = self.box(kernel.buffer(op.q, 2), [0], [schedule.key_width]).load()

    def box(self, buffer: Buffer, origins: list[Operand], extents: list[int]) -> Box:
        """Of a buffer whose first two axes are rows and heads."""
        first = self.group * self._heads.group_size
        limits = {1: first + self._heads.group_size} if self._heads.group_size % WARP_ROWS else {}
        return buffer.box([self.row, first + self.head_tile * WARP_ROWS, *origins], [1, WARP_ROWS, *extents], limits)

    def walk(
        self, route: Route, split: Expr, partials: Partials, on_products: Callable[[Expr, Expr], None] | None = None
    ) -> None:
        """Attends to every `splits`th tile. Other workgroups use the time in which one waits for its keys."""
        kernel, schedule, element = self._kernel, self._schedule, self._heads.element
        count, splits = schedule.tuning.keys, kernel.number(partials.splits)
        caches = [kernel.buffer(cache, 3) for cache in (route.keys, route.values)]
        query = Shared.allocate((WARP_ROWS, schedule.key_width), element)
        keys, values = (
            Shared.allocate((count, width), element) for width in (schedule.key_width, schedule.value_width)
        )
        rows = Shared.allocate((count, 1), integer(32))  # looked up once, for all the threads that read a row
        exchange = Shared.allocate((WARP_ROWS, count), ir.F32Type.get())  # Every warp needs every score.

        rows.store(self._rows(route, split))
        query.store(self._query)
        softmax = OnlineSoftmax(WARP_ROWS, schedule.value_width, self._scale)
        with loop(split, route.tiles, splits, carry=softmax.state) as tile:
            fetched = [
                cache.gather(rows.load(), 0, to.shape[1]) for cache, to in zip(caches, (keys, values), strict=True)
            ]
            visible, next_rows = rows.T.load() != _UNSEEN, self._rows(route, tile + splits)
            keys.store(fetched[0])
            values.store(fetched[1])
            products = schedule.multiply(query, keys.T).wait()
            if on_products is not None:
                on_products(tile, products)
            exchange.store(where(visible.broadcast(products.shape), softmax.scores(products), HIDDEN))
            rows.store(next_rows)
            weights = softmax.weights(exchange.load(), element)
            softmax.weighted.set(schedule.multiply(weights, values, softmax.weighted).wait())
        attention = softmax.weighted * softmax.normaliser()
        self.box(kernel.buffer(partials.attention), [split, 0], [1, schedule.value_width]).store(attention)
        self.box(kernel.buffer(partials.lse), [split], [1]).store(softmax.lse())

    def _rows(self, route: Route, tile: Expr) -> Expr:
        """Where a tile's keys lie. A hidden one is not read: it may be a stale NaN, which no weight of 0 cancels."""
        (first, stop), rows_a_page = route.span(tile), route.keys.type.shape[1]
        numbers = first + iota((self._schedule.tuning.keys, 1), 0)
        pages = self._requests.pages(self._request, numbers // rows_a_page)
        rows = self._requests.cache_rows(pages, numbers % rows_a_page, rows_a_page)
        return where(numbers < stop, rows * self._heads.groups + self.group, _UNSEEN)
