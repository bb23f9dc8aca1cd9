"""Chooses register layouts. Each op links its tiles; the firmest link that reaches a tile decides, once."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import count
from math import prod
from typing import TypeAlias

from trilith.dialect import tile
from trilith.dialect.definition import Value
from trilith.dialect.layout import RegisterLayout, log2
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import name_of, ops_of, target_of, walk
from trilith.dialect.tile.types import is_tile, shape_of
from trilith.passes.rewriting import LOOP_BOUNDS, blocks_of, is_control_flow, is_loop, terminator

Rule = Callable[[RegisterLayout], RegisterLayout]
Offer: TypeAlias = RegisterLayout | Callable[[], RegisterLayout]  # a function is asked when its turn comes

_HALF_BYTES = 2  # A run that suits 16-bit tiles suits the wider ones made from them too.


class Firmness(IntEnum):
    SAME = -1  # no conversion can stand in between
    EXACT = 0  # anything else costs a conversion
    OPERAND = 1  # what a product would like, though it may take another order of k
    CONVERSION = 2  # the far side of a conversion that the body asked for
    GUESS = 3


def is_elementwise(op: ir.OpView) -> bool:
    return name_of(op).startswith(("arith.", "math.")) and is_tile(op.results[0])


def default_layout(value: Value, at: ir.OpView) -> RegisterLayout:
    return RegisterLayout.coalesced(shape_of(value), element_bytes(value.type), target_of(at).lanes, tile.warps_of(at))


def _reduces_short_row(op: tile.Reduce) -> bool:
    """One that would span several warps, and yet leave some with only copies."""
    (rows, columns), lanes = shape_of(op.source), target_of(op).lanes
    return rows == op.axis == 1 and lanes < columns < lanes * tile.warps_of(op)


def _in_each_warp(value: Value, at: ir.OpView) -> RegisterLayout:
    """Each warp holds all of the tile, so that reducing it takes no barrier."""
    one = RegisterLayout.coalesced(shape_of(value), element_bytes(value.type), target_of(at).lanes, 1)
    return RegisterLayout.of(one.shape, one.lanes, [0] * log2(tile.warps_of(at)))


class Propagation:
    """`layouts` has every tile of the kernel but the `free` ones.

    A free tile is a formula in scalars and coordinates, such as a mask. Each user gets its own copy, in its own layout.
    """

    def __init__(self, kernel: tile.Kernel) -> None:
        self.layouts: dict[Value, RegisterLayout] = {}
        self.free: set[Value] = set()
        self._links: dict[Value, list[tuple[Firmness, Value, Rule]]] = defaultdict(list)
        self._offers: list[tuple[Firmness, int, Value, Offer]] = []
        self._arrival = count()
        bound = []
        for op in walk(kernel):
            if self._is_formula(op):
                self.free.add(op.results[0])
            else:
                self._link_op(op)
                bound += [(result, op) for result in op.results if is_tile(result)]
        self._settle()
        short = {op.source for op in ops_of(kernel, tile.Reduce) if _reduces_short_row(op)}
        for value, op in sorted(bound, key=lambda pair: (-prod(shape_of(pair[0])), pair[0] not in short)):
            if value not in self.layouts:
                self._offer(Firmness.GUESS, value, (_in_each_warp if value in short else default_layout)(value, op))
                self._settle()

    def _is_formula(self, op: ir.OpView) -> bool:
        plain = isinstance(op, tile.Splat | tile.Iota | tile.Broadcast) or is_elementwise(op)
        return plain and all(operand in self.free for operand in op.operands if is_tile(operand))

    def _offer(self, firmness: Firmness, value: Value, offer: Offer) -> None:
        heapq.heappush(self._offers, (firmness, next(self._arrival), value, offer))

    def _settle(self) -> None:
        while self._offers:
            _, _, value, offer = heapq.heappop(self._offers)
            if is_tile(value) and value not in self.layouts and value not in self.free:
                self.layouts[value] = layout = offer() if callable(offer) else offer
                for firmness, neighbour, rule in self._links[value]:
                    self._offer(firmness, neighbour, rule(layout))

    def _link(self, source: Value, target: Value, rule: Rule, firmness: Firmness = Firmness.EXACT) -> None:
        self._links[source].append((firmness, target, rule))

    def _link_equal(self, hub: Value, others: Sequence[Value]) -> None:
        for other in others:
            self._link(hub, other, lambda layout: layout)
            self._link(other, hub, lambda layout: layout)

    def _link_sizes(self, large: Value, small: Value, workable: Rule = lambda layout: layout) -> None:
        self._link(large, small, lambda layout: workable(layout).resized(shape_of(small)))
        self._link(small, large, lambda layout: layout.spread(shape_of(large)), Firmness.GUESS)

    def _link_op(self, op: ir.OpView) -> None:
        match op:
            case tile.Mma():
                self._offer(Firmness.EXACT, op.result, op.product.c().canonical())
                self._link_equal(op.result, list(op.operands)[2:])
                if not op.needs_shared("a"):
                    self._offer(Firmness.OPERAND, op.a, op.product.a().canonical())
                if not op.needs_shared("b"):
                    self._offer(Firmness.OPERAND, op.b, partial(self._matching_b, op))
            case tile.Broadcast():
                self._link(op.result, op.source, lambda layout: layout.resized(shape_of(op.source)))
                self._link(
                    op.source, op.result, lambda layout: layout.spread(shape_of(op.result), True), Firmness.GUESS
                )
            case tile.Gather():
                self._link_sizes(op.result, op.rows)
            case tile.IndexedOp():
                self._link_equal(op.places, [op.values, *op.results])
                self._link_equal(op.values, list(op.results))
            case tile.Reshape():
                self._link(op.source, op.result, op.narrowed)
                self._link(op.result, op.source, lambda layout: replace(layout, shape=shape_of(op.source)))
            case tile.NarrowingOp():
                if isinstance(op, tile.Fold):
                    self._offer_whole_groups(op)
                self._link(op.source, op.result, lambda layout: op.narrowed(op.workable(layout)))
                self._link(
                    op.result, op.source, lambda layout: op.workable(layout.spread(shape_of(op.source))), Firmness.GUESS
                )
            case tile.Concat():
                for part in op.parts:
                    self._link(part, op.result, lambda layout: layout.resized(shape_of(op.result)))
                    self._link_sizes(op.result, part, op.workable)
            case tile.Transpose():
                self._link(op.source, op.result, RegisterLayout.transposed)
                self._link(op.result, op.source, RegisterLayout.transposed)
            case tile.Stripe():
                shape = shape_of(op.result)
                row = RegisterLayout.coalesced((1, shape[1]), _HALF_BYTES, target_of(op).lanes, tile.warps_of(op))
                for each in (op.source, op.result):
                    self._offer(Firmness.EXACT, each, row.resized(shape))
            case tile.Coalesce():
                self._link(
                    op.source, op.result, lambda layout: layout.coalesced_in_warps(element_bytes(op.result.type))
                )
            case tile.Convert():
                width = element_bytes(op.result.type)
                for near, far in ((op.source, op.result), (op.result, op.source)):
                    self._link(near, far, lambda layout: layout.widened(width), Firmness.CONVERSION)
            case _ if isinstance(op, tile.Wait | tile.Lookup) or is_elementwise(op):
                self._link_equal(op.results[0], list(op.operands))
            case _ if is_control_flow(op):
                for number, result in enumerate(op.results):
                    self._link_equal(result, [terminator(block).operands[number] for block in blocks_of(op)])
                    if is_loop(op):
                        self._link_carried(op, number)

    def _offer_whole_groups(self, op: tile.Fold) -> None:
        """If the sums alone can occupy every thread, each thread takes all the terms of its own."""
        (rows, columns), lanes, warps = shape_of(op.result), target_of(op).lanes, tile.warps_of(op)
        if columns > 1 and rows * columns >= lanes * warps:
            sums = RegisterLayout.coalesced((rows, columns), _HALF_BYTES, lanes, warps)
            self._offer(Firmness.GUESS, op.source, sums.strided(op.group).canonical())

    def _matching_b(self, op: tile.Mma) -> RegisterLayout:
        """B takes k in the order in which A holds it. A had its offer first, and so has its layout by now."""
        order = op.product.k_order_of(self.layouts[op.a]) if op.a in self.layouts else None
        return op.product.b(order).canonical()

    def _link_carried(self, loop: ir.OpView, number: int) -> None:
        result, argument = loop.results[number], blocks_of(loop)[0].arguments[1 + number]
        self._link_equal(result, [loop.operands[LOOP_BOUNDS + number]])
        self._link(result, argument, lambda layout: layout, Firmness.SAME)
        self._link(argument, result, lambda layout: layout, Firmness.SAME)
