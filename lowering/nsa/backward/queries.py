"""The gradient of the queries, by the same walks as the forward pass."""

from functools import partial

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.language.arithmetic import Expr, Variable, when
from trilith.language.tiles import rematerialize, transpose
from trilith.lowering.host import Host, KernelScope
from trilith.lowering.nsa import schedules
from trilith.lowering.nsa.backward.query_partials import queries_by_keys
from trilith.lowering.nsa.backward.statistics import FIELDS, Statistics
from trilith.lowering.nsa.branch import Heads, allocate_sum, store_sum
from trilith.lowering.nsa.key_ranges import KeyRange
from trilith.lowering.nsa.keys_outermost.division import Division
from trilith.lowering.nsa.pieces import Operands, Rings, Sum, inner_products
from trilith.lowering.nsa.schedules import Schedule
from trilith.lowering.nsa.walks import KeyTile, KeyTiles, Place, Resident, Sweep


class QueryGradient:
    def __init__(
        self, kernel: KernelScope, op: nsa.BranchBackward, schedule: Schedule, place: Place, statistics: Value
    ) -> None:
        self._kernel, self._op, self._schedule, self._rows = kernel, op, schedule, place.rows
        self._k, self._v = kernel.buffer(op.k, 2), kernel.buffer(op.v, 2)
        self._keys = Rings(schedule.depth, schedule.keys, schedule.key_width, self._k.element)
        self._values = Rings(schedule.depth, schedule.keys, schedule.value_width, self._v.element)
        self._statistics = Statistics.unpack(place.rows.vectors(kernel.buffer(statistics, 2), FIELDS).load(), axis=1)
        self._d_output = Resident(kernel.buffer(op.d_output, 2), place.rows, schedule.value_width, schedule.query_slots)
        self._query = Resident(kernel.buffer(op.q, 2), place.rows, schedule.key_width, schedule.query_slots)
        self.total = Sum(schedule.multiply, schedule.rows, schedule.key_width)

    def step(self, tile: KeyTile) -> None:
        """The values go first, since the keys are needed to the end."""
        products = partial(inner_products, self._schedule.multiply)
        query, d_output = self._query.pieces, self._d_output.pieces
        tile.fill(self._values, self._v)
        tile.fill(self._keys, self._k)
        if tile.wanted is None and self._schedule.reads_ahead:
            d_probabilities, [keys] = products(d_output, self._values.take()).wait(), self._keys.consume()
            for_scores, for_sum = transpose(keys.load()), keys.load()  # Each product has fragments of its own.
            self._keys.release()
            self._add(tile, [for_sum], self._schedule.multiply(query[0], for_scores).wait(), d_probabilities)
            return
        values = self._values.consume()
        if tile.wanted is None:
            pending, pieces = products(d_output, values), self._keys.consume()
            scores, d_probabilities = products(query, pieces), pending.wait()
            self._values.release()
            self._add(tile, pieces, scores.wait(), d_probabilities)
        else:
            pieces = self._keys.consume()
            with when(tile.wanted, carry=self.total.state):
                self._add(tile, pieces, products(query, pieces).wait(), products(d_output, values).wait())
            self._values.release()
        self._keys.release()

    def _add(self, tile: KeyTile, keys: Operands, scores: Expr, d_probabilities: Expr) -> None:
        probabilities = self._statistics.probabilities(scores, self._op.scale)
        d_scores = Variable(self._statistics.score_gradients(probabilities, d_probabilities))
        tile.hide(d_scores, 0.0)
        self.total.finish(self.total.start(d_scores.to(self._k.element), keys))

    def finish(self, dq: Value) -> None:
        self._d_output.release()
        self._query.release()
        if self._schedule.stores_afresh:
            rematerialize()
        addend = None if self._op.dq_addend is None else self._kernel.buffer(self._op.dq_addend, 2)
        result, ring = self._kernel.buffer(dq, 2), self._values.widest if self._schedule.prefetch_addend else None
        for first, total in self.total:
            store_sum(self._rows, result, total, self._op.scale, addend, ring, first)


def queries_along(
    name: str, op: nsa.BranchBackward, host: Host, statistics: Value, key_range: KeyRange, pooled: bool
) -> Value:
    schedule = schedules.for_sweep_gradient(host.target, Heads.of(op))
    walk, dq = Sweep(host, op, schedule, pooled), allocate_sum(op, op.dq, op.dq_addend, op.q)
    with host.kernel(name, schedule.workgroup, walk.items) as kernel:
        place = walk.enter(kernel)
        gradient = QueryGradient(kernel, op, schedule, place, statistics)
        tail = schedule.tail_for(key_range.longest and key_range.longest + place.rows.tokens - 1)
        KeyTiles(place, key_range, schedule.keys, tail).visit(gradient.step, gradient.total.state)
        gradient.finish(dq)
    return dq


def queries_by_lists(op: nsa.SelectedBackward, host: Host, statistics: Value) -> Value:
    schedule = schedules.for_selection_gradient(host.target, Heads.of(op), op.block_size, op.slots)
    division, dq = Division(host, op, schedule), allocate_sum(op, op.dq, op.dq_addend, op.q)
    if walk := division.walk:
        with division.by_queries("nsa_selected_dq", walk) as (kernel, place):
            gradient = QueryGradient(kernel, op, schedule, place, statistics)
            walk.visit(kernel, place, gradient.step, gradient.total.state)
            gradient.finish(dq)
    if schedule.keys_outermost:
        queries_by_keys(op, host, schedule.partials, division, statistics, dq)
    return dq
