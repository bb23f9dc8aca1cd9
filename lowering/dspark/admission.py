"""`dspark.schedule` and `dspark.allocate`: one launch if the candidates fit one tile, and otherwise four or five.

Only the survivals are sorted, not their owners. The cut through them is then a threshold and a number of ties, and
each candidate can tell from those whether it is admitted.
"""

from dataclasses import dataclass

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, Operand, Variable, ceil_div, clamp, loop, maximum, minimum, when, where
from trilith.language.tiles import Buffer, Shared, as_index, full, iota, reduce, reshape, running_sum, transpose
from trilith.lowering.dspark.buffers import as_column, workspace
from trilith.lowering.dspark.sorting import COLUMNS, ROWS, SHAPE, TILE, WORKGROUP, count_ahead, merge_tiles, sort_tile
from trilith.lowering.dspark.survival import survivals
from trilith.lowering.host import Host, KernelScope, allocate, index, runtime_assert, size
from trilith.lowering.rules import lowers

_ABOVE_ALL = 2.0  # survivals
_NEVER = 2**31 - 1
_SUMMED_ROWS = 8 * ROWS  # Loads wait for memory together only within one turn of a loop.
_TILES_AT_ONCE = 64


@lowers(dspark.Schedule, dspark.Allocate)
def admit(op: dspark.Admission, host: Host) -> list[Value]:
    plan = _Plan(op, WORKGROUP.warps * host.target.lanes)
    tiles = ceil_div(plan.count, TILE)
    with host.kernel("schedule", WORKGROUP, where(tiles <= 1, index(1), 0)) as kernel:
        candidates = plan.candidates(kernel, 0, first_time=True)
        most, tokens = plan.most(kernel), kernel.number(plan.requests).to(ir.F32Type.get())
        ordered = sort_tile(candidates.survival)
        count, tokens = plan.stop(kernel, ordered, 0, most, tokens)
        plan.store_totals(kernel, count, tokens)
        taken = _numbers() < count
        threshold = _over_all(where(taken, ordered, _ABOVE_ALL), "min")
        ties = _over_all((taken & (ordered == threshold)).to(integer(32)), "sum")
        plan.store_lengths(kernel, candidates, threshold, ties)
    _admit_tiles(host, plan, where(tiles <= 1, 0, tiles))
    return list(plan.results.values())


def _admit_tiles(host: Host, plan: "_Plan", tiles: Expr) -> None:
    """Each step has a workgroup for every tile."""
    sorted_tiles = workspace(ir.F32Type.get(), tiles, TILE)
    with host.kernel("schedule_sort", WORKGROUP, tiles) as kernel:
        candidates = plan.candidates(kernel, kernel.item * TILE, first_time=True)
        kernel.buffer(sorted_tiles).box([kernel.item, 0], [1, TILE]).store(sort_tile(candidates.survival))
    merged = merge_tiles(host, sorted_tiles)
    counts, totals = _stops(host, plan, merged, tiles)
    by_tile, in_all = as_column(sorted_tiles), as_column(merged)
    with host.kernel("schedule_cut", WORKGROUP, tiles) as kernel:
        candidates = plan.candidates(kernel, kernel.item * TILE, first_time=False)
        count = _earliest(kernel.buffer(counts))
        with when(kernel.item == 0):
            plan.store_totals(kernel, count, kernel.buffer(totals).gather(maximum(count - 1, 0) // TILE, 0, 1))
        threshold = where(count == 0, _ABOVE_ALL, kernel.buffer(in_all).gather(count - 1, 0, 1))
        ties = count - _place(kernel.buffer(by_tile), threshold, kernel.item)
        plan.store_lengths(kernel, candidates, threshold, ties)


def _stops(host: Host, plan: "_Plan", merged: Value, tiles: Expr) -> tuple[Value, Value]:
    """For each tile of the sorted survivals, the count and the tokens if admission does not stop before it."""
    f32 = ir.F32Type.get()
    counts, totals = workspace(integer(32), tiles, 1), workspace(f32, tiles, 1)
    with host.kernel("schedule_stop", WORKGROUP, tiles) as kernel:
        source, row = kernel.buffer(merged, 2), kernel.item * ROWS
        ordered, before = source.box([row, 0], SHAPE).load(), Variable(full(SHAPE, 0.0))
        with loop(0, row, _SUMMED_ROWS, carry=[before]) as first:
            parts = [source.box([first + step, 0], SHAPE, {0: row}).load() for step in range(0, _SUMMED_ROWS, ROWS)]
            before.set(sum(parts, before))
        by_warp = Shared.allocate((ROWS, 1), f32)  # Otherwise layout inference gives every warp the whole tile.
        by_warp.store(reduce(before, "sum"))
        tokens = reduce(by_warp.T.load(), "sum") + kernel.number(plan.requests).to(f32)
        found = plan.stop(kernel, ordered, kernel.item * TILE, plan.most(kernel), tokens)
        for buffer, value in zip((counts, totals), found, strict=True):
            kernel.buffer(buffer).box([kernel.item, 0], [1, 1]).store(value)
    return counts, totals


def _earliest(counts: Buffer) -> Expr:
    least = Variable(full((_TILES_AT_ONCE, 1), _NEVER))
    with loop(0, counts.size(0), _TILES_AT_ONCE, carry=[least]) as first:
        inside = iota((_TILES_AT_ONCE, 1), 0) < counts.size(0) - first
        least.set(minimum(least, where(inside, counts.box([first, 0], least.shape).load(), _NEVER)))
    return reduce(least, "min", axis=0)


def _place(sorted_tiles: Buffer, value: Expr, tile: Expr) -> Expr:
    """How many survivals come before the first in `tile` that equals `value`."""
    ahead = Variable(full((_TILES_AT_ONCE, 1), 0))
    with loop(0, sorted_tiles.size(0) // TILE, _TILES_AT_ONCE, carry=[ahead]) as first:
        others = iota((_TILES_AT_ONCE, 1), 0) + first
        (count,) = count_ahead(sorted_tiles, TILE, [others], value.broadcast(others.shape), tile)
        ahead.set(ahead + count)
    return reduce(ahead, "sum", axis=0)


@dataclass(frozen=True)
class _Candidates:
    """A tile of drafts, by request and then by position. One that cannot be admitted has a survival of zero."""

    request: Expr
    position: Expr
    survival: Expr
    before: Expr  # the survival of the position before


class _Plan:
    def __init__(self, op: dspark.Admission, threads: int) -> None:
        self._threads = threads
        self.op, self.requests, self.length = op, size(op.scores, 0), op.scores.type.shape[1]
        self.count = self.requests * self.length
        names = (name for name, _, _ in op.bound().outputs())
        self.results = {name: allocate(getattr(op, name).type, [self.requests]) for name in names}
        if op.calibrated:
            self.results["survival"] = op.scores
        self._stored = as_column(self.results["survival"])
        self._caps = None if isinstance(op, dspark.Schedule) or op.caps is None else as_column(op.caps)
        if isinstance(op, dspark.Schedule):
            message = f"'step_curve' of dspark.schedule must have at least requests * {self.length + 1} + 1 entries"
            runtime_assert(size(op.step_curve, 0) > self.count + self.requests, message)
            self._curve = as_column(op.step_curve)

    def candidates(self, kernel: KernelScope, first: Operand, first_time: bool) -> _Candidates:
        # A column is dealt to the threads in turn. It is numbered so that each gets neighbours, and each warp a row.
        run, slot, stored = TILE // self._threads, iota((TILE, 1), 0), kernel.buffer(self._stored)
        number = slot % self._threads * run + slot // self._threads + first
        request, position = number // self.length, number % self.length

        def in_order(column: Expr) -> Expr:
            return reshape(transpose(reshape(column, (run, self._threads))), SHAPE)

        if first_time and not self.op.calibrated:
            logits, f32 = kernel.buffer(self.op.scores), ir.F32Type.get()
            survival, before = survivals(self.op, kernel, position, lambda at: logits.gather(request, at, 1).to(f32))
            stored.box([first, 0], [TILE, 1]).store(in_order(survival))
        else:
            survival, before = stored.gather(number, 0, 1), stored.gather(number - 1, 0, 1)
        survival = where(number < kernel.number(self.count), survival, 0.0)
        if self._caps is not None:
            cap = as_index(kernel.buffer(self._caps).gather(request, 0, 1))
            survival, before = where(position < cap, survival, 0.0), where(position <= cap, before, 0.0)
        number = _numbers() + first
        return _Candidates(number // self.length, number % self.length, in_order(survival), in_order(before))

    def most(self, kernel: KernelScope) -> Expr:
        count = kernel.number(self.count)
        if isinstance(self.op, dspark.Allocate):
            return clamp(as_index(kernel.buffer(self.op.budget).read(0)), 0, count)
        return count

    def stop(self, kernel: KernelScope, ordered: Expr, first: Operand, most: Expr, tokens: Expr) -> tuple[Expr, Expr]:
        """The count where admission stops, or else `most`; and `tokens` with what this tile adds up to there."""
        number, goes_on = _numbers() + first, ordered > 0.0
        if isinstance(self.op, dspark.Schedule):
            curve, batch = kernel.buffer(self.op.step_curve), kernel.number(self.requests) + first
            old, new = (curve.box([batch + step], [TILE]).load(SHAPE) for step in (0, 1))
            # The change in throughput, in a form that does not cancel: on a flat curve every candidate is a gain.
            goes_on &= ordered * new + (tokens + _sums_before(ordered)) * (new - old) > 0.0
        count = minimum(most, _over_all(where(goes_on, _NEVER, number), "min"))
        return count, tokens + _over_all(where(number < count, ordered, 0.0), "sum")

    def store_totals(self, kernel: KernelScope, count: Expr, tokens: Expr) -> None:
        found = {"selected_count": count, "expected_tokens": tokens}
        if isinstance(self.op, dspark.Schedule):
            steps = kernel.buffer(self._curve).gather(count + kernel.number(self.requests), 0, 1)
            found["expected_throughput"] = tokens * steps
        for name, value in found.items():
            kernel.buffer(self.results[name]).box([0], [1]).store(value)

    def store_lengths(self, kernel: KernelScope, candidates: _Candidates, threshold: Expr, ties: Expr) -> None:
        """A request's length is written by its first draft that is left out, or else by its last.

        `threshold` is the last survival that is admitted, and `ties` how many that equal it are, from this tile on.
        """
        left = ties - _sums_before((candidates.survival == threshold).to(integer(32)))

        def is_admitted(survival: Expr, has_room: Expr) -> Expr:
            return (survival > threshold) | (survival == threshold) & has_room

        admitted, position = is_admitted(candidates.survival, left > 0), candidates.position
        reached = (position == 0) | is_admitted(candidates.before, left >= 0)
        writes = where(admitted, position == self.length - 1, reached)
        lengths = kernel.buffer(self.results["lengths"])
        lengths.scatter(where(writes, candidates.request, -1), position + admitted.to(integer(32)))


def _numbers() -> Expr:
    return iota(SHAPE, 0) * COLUMNS + iota(SHAPE, 1)


def _over_all(values: Expr, kind: str) -> Expr:
    return reduce(reduce(values, kind), kind, axis=0)


def _sums_before(values: Expr) -> Expr:
    rows = reduce(values, "sum")
    return running_sum(values) - values + (running_sum(rows, axis=0) - rows)
