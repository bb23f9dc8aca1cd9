"""The two products of attention, for a tile of queries that meets tile after tile of keys."""

from copy import copy
from dataclasses import replace
from functools import partial

from trilith.dialect.nsa import Scoring
from trilith.language.arithmetic import Expr, Variable, loop, when
from trilith.language.tiles import Pending
from trilith.lowering.host import KernelScope
from trilith.lowering.nsa.key_ranges import KeyRange
from trilith.lowering.nsa.pieces import Operands, Rings, inner_products
from trilith.lowering.nsa.schedules import Schedule
from trilith.lowering.nsa.softmax import HIDDEN, LazySoftmax, OnlineSoftmax
from trilith.lowering.nsa.walks import KeyTile, KeyTiles, Place, Resident


class Attention:
    def __init__(self, kernel: KernelScope, op: Scoring, schedule: Schedule, place: Place) -> None:
        self._schedule, self._place, self._scale = schedule, place, op.scale
        self._k, self._v = kernel.buffer(op.k, 2), kernel.buffer(op.v, 2)
        self._keys = Rings(schedule.depth, schedule.keys, schedule.key_width, self._k.element)
        self._values = Rings(schedule.depth, schedule.keys, schedule.value_width, self._v.element)
        self.query = Resident(kernel.buffer(op.q, 2), place.rows, schedule.key_width, schedule.query_slots)

    def softmax(self) -> OnlineSoftmax:
        kind = LazySoftmax if self._schedule.rescales_lazily else OnlineSoftmax
        return kind(self._schedule.rows, self._schedule.value_width, self._scale)

    def sparing_registers(self) -> "Attention":
        """For a second softmax, whose sums leave no room to read ahead."""
        twin = copy(self)
        twin._schedule = replace(self._schedule, reads_ahead=False)
        return twin

    def _operand(self, rings: Rings) -> Operands:
        return rings.take() if self._schedule.reads_ahead else rings.consume()

    def _finish(self, product: Pending, rings: Rings) -> Expr:
        result = product.wait()
        if not self._schedule.reads_ahead:
            rings.release()
        return result

    def products(self, tile: KeyTile) -> Expr:
        """Of the queries and these keys, neither scaled nor masked."""
        return self._finish(self._start_scores(tile), self._keys)

    def _start_scores(self, tile: KeyTile) -> Pending:
        tile.fill(self._keys, self._k)
        return inner_products(self._schedule.multiply, self.query.pieces, self._operand(self._keys))

    def _finish_scores(self, softmax: OnlineSoftmax, tile: KeyTile, products: Pending) -> Variable:
        scores = softmax.scores(self._finish(products, self._keys))
        tile.hide(scores, HIDDEN)
        return scores

    def _start_sum(self, softmax: OnlineSoftmax, tile: KeyTile, weights: Variable) -> Pending:
        tile.fill(self._values, self._v)
        [values] = self._operand(self._values)
        return self._schedule.multiply(weights, values, softmax.weighted)

    def _finish_sum(self, softmax: OnlineSoftmax, total: Pending) -> None:
        softmax.weighted.set(self._finish(total, self._values))

    def _weights(self, softmax: OnlineSoftmax, tile: KeyTile) -> Variable:
        return Variable(softmax.weights(self._finish_scores(softmax, tile, self._start_scores(tile)), self._v.element))

    def step(self, softmax: OnlineSoftmax, tile: KeyTile) -> None:
        if tile.wanted is None:
            self._finish_sum(softmax, self._start_sum(softmax, tile, self._weights(softmax, tile)))
            return
        tile.fill(self._keys, self._k)
        tile.fill(self._values, self._v)
        keys, [values], multiply = self._keys.consume(), self._values.consume(), self._schedule.multiply
        with when(tile.wanted, carry=softmax.state):
            scores = softmax.scores(inner_products(multiply, self.query.pieces, keys).wait())
            tile.hide(scores, HIDDEN)
            softmax.weighted.set(multiply(softmax.weights(scores, self._v.element), values, softmax.weighted).wait())
        self._keys.release()
        self._values.release()

    def pass_over(self, softmax: OnlineSoftmax, key_range: KeyRange) -> None:
        """For a range of about one tile."""
        key_tiles = KeyTiles(self._place, key_range, self._schedule.keys_for(key_range.longest))
        key_tiles.visit(partial(self.step, softmax), softmax.state)

    def sweep(self, softmax: OnlineSoftmax, key_range: KeyRange, slack: int = 0) -> None:
        """`slack` is how much longer than one query's range that of all the tile's queries may be."""
        schedule, step = self._schedule, partial(self.step, softmax)
        key_tiles = KeyTiles(
            self._place, key_range, schedule.keys, schedule.tail_for(key_range.longest and key_range.longest + slack)
        )
        if schedule.rescales_lazily or not schedule.software_pipelined:
            key_tiles.visit(step, softmax.state)
            return
        with when(key_tiles.start < key_tiles.tail, carry=softmax.state):
            self._sweep_pipelined(softmax, key_tiles)
        key_tiles.visit_tail(step, softmax.state)

    def _sweep_pipelined(self, softmax: OnlineSoftmax, key_tiles: KeyTiles) -> None:
        """Each tile's softmax runs while the tile before it is still being multiplied by its values."""
        weights = self._weights(softmax, key_tiles.tile(key_tiles.start))
        with loop(
            key_tiles.start + key_tiles.keys, key_tiles.tail, key_tiles.keys, carry=[weights, *softmax.state]
        ) as key:
            products = self._start_scores(key_tiles.tile(key))
            total = self._start_sum(softmax, key_tiles.tile(key - key_tiles.keys), weights)
            fresh, decay = softmax.update(self._finish_scores(softmax, key_tiles.tile(key), products))
            self._finish_sum(softmax, total)
            softmax.rescale(decay)
            weights.set(fresh.to(weights.element))
        self._finish_sum(softmax, self._start_sum(softmax, key_tiles.tile(key_tiles.tail - key_tiles.keys), weights))
