"""The gradients of one tile of keys and values, as the queries that see it stream past.

All products are formed transposed, keys by queries, so that P and dS feed the next product straight from registers.
"""

from collections.abc import Callable
from math import gcd

from trilith.dialect import nsa
from trilith.dialect.arithmetic import Expr, Operand, Variable, ceil_div, loop, maximum
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.tile.builder import Buffer, Ring, Shared, full, transpose
from trilith.lowering.host import KernelScope
from trilith.lowering.nsa.backward.statistics import FIELDS, Statistics
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.schedules import KeySchedule

# Given the probabilities, the queries' positions and the place of the first query, zeroes what is not visible.
Hide = Callable[[Variable, Expr, Expr], None]


class KeyGradients:
    """`wanted` is "k", "v" or "kv": wide heads leave no room in registers for both sums."""

    def __init__(
        self, kernel: KernelScope, op: nsa.BranchBackward, schedule: KeySchedule, wanted: str, statistics: Value
    ) -> None:
        self._kernel, self._op, self._schedule, self._heads = kernel, op, schedule, Heads.of(op)
        self._statistics = kernel.buffer(statistics, 2, 2)
        self._widths = {"k": schedule.key_width, "v": schedule.value_width}
        self.totals = {name: Variable(full((schedule.keys, self._widths[name]), 0.0)) for name in wanted}
        self.tile_heads = gcd(self._heads.group_size, schedule.rows)
        self.tokens = schedule.rows // self.tile_heads

    def accumulate(self, key: Expr, group: Expr, first: Expr, stop: Expr, rows: Buffer | None, hide: Hide) -> None:
        """Sums over the queries from `first` to `stop`: rows of q, or places in the list `rows`."""
        kernel, op, schedule, element = self._kernel, self._op, self._schedule, self._heads.element
        multiply, head_tiles = schedule.multiply, self._heads.group_size // self.tile_heads
        held = {
            name: Ring(1, (schedule.keys, self._widths[name]), element)
            for name in ("kv" if "k" in self.totals else "k")
        }
        for name, ring in held.items():
            ring.fill(kernel.buffer(getattr(op, name), 2).box([key, group, 0], [schedule.keys, 1, self._widths[name]]))
        own = {name: ring.consume() for name, ring in held.items()}
        queries, d_outputs = (Ring(schedule.depth, (schedule.rows, self._widths[name]), element) for name in "kv")
        packed = Ring(schedule.depth, (schedule.rows, FIELDS), ir.F32Type.get())

        steps = ceil_div(maximum(stop - first, 0), self.tokens) * head_tiles
        with loop(0, steps, carry=list(self.totals.values())) as step:
            token = first + step // head_tiles * self.tokens
            head = group * self._heads.group_size + step % head_tiles * self.tile_heads
            limits: dict[int, Operand] = {0: stop}
            for ring, source, name in ((queries, op.q, "k"), (d_outputs, op.d_output, "v")):
                extents = [self.tokens, self.tile_heads, self._widths[name]]
                ring.fill(kernel.buffer(source, 2).listed_box(rows, [token, head, 0], extents, limits))
            packed.fill(
                self._statistics.listed_box(
                    rows, [token, head * FIELDS], [self.tokens, self.tile_heads * FIELDS], limits
                )
            )

            query = queries.consume()
            scores = multiply(own["k"], query.T)
            d_output = d_outputs.consume()
            d_probabilities = multiply(own["v"], d_output.T) if "k" in self.totals else None
            statistics = Statistics.unpack(transpose(packed.take()), axis=0)
            probabilities = statistics.probabilities(scores.wait(), op.scale)
            hide(probabilities, statistics.position, token)
            terms: dict[str, tuple[Expr, Shared]] = {}
            if "v" in self.totals:
                terms["v"] = (probabilities * statistics.gate).to(element), d_output
            if d_probabilities is not None:
                terms["k"] = statistics.score_gradients(probabilities, d_probabilities.wait()).to(element), query
            sums = {name: multiply(*factors, self.totals[name]) for name, factors in terms.items()}
            for name, ring in (("v", d_outputs), ("k", queries)):
                if name in sums:
                    self.totals[name].set(sums[name].wait())
                ring.release()
        for ring in held.values():
            ring.release()

    def result(self, name: str) -> Expr:
        return self.totals[name] * self._op.scale if name == "k" else self.totals[name]
