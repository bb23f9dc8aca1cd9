"""`dspark.schedule` and `dspark.allocate`: one launch if the candidates fit one tile, and otherwise three.

Only the survivals are sorted, not their owners. The cut through them is then a threshold and a number of ties, and
each candidate can tell from those whether it is admitted.
"""

from dataclasses import dataclass

from trilith.dialect import dspark
from trilith.dialect.arithmetic import Expr, Operand, Variable, ceil_div, clamp, loop, minimum, where
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.tile.builder import as_index, full, iota, reduce, reshape, running_sum, transpose
from trilith.lowering.dspark.buffers import as_column, workspace
from trilith.lowering.dspark.sorting import COLUMNS, SHAPE, TILE, WORKGROUP, merge_tiles, sort_tile
from trilith.lowering.dspark.survival import survivals
from trilith.lowering.host import Host, KernelScope, allocate, index, insist, size

_ABOVE_ALL = 2.0  # survivals


def admit(op: dspark.Admission, host: Host) -> list[Value]:
    plan = _Plan(op, WORKGROUP.warps * host.target.lanes)
    tiles = ceil_div(plan.count, TILE)
    with host.kernel("schedule", WORKGROUP, where(tiles <= 1, index(1), 0)) as kernel:
        candidates, cut = plan.candidates(kernel, 0, first_time=True), _Cut(plan, kernel)
        cut.extend(sort_tile(candidates.survival), 0)
        cut.store()
        cut.apply(candidates)

    tiles = where(tiles <= 1, 0, tiles)
    sorted_tiles = workspace(ir.F32Type.get(), tiles, TILE)
    with host.kernel("schedule_sort", WORKGROUP, tiles) as kernel:
        candidates = plan.candidates(kernel, kernel.item * TILE, first_time=True)
        kernel.buffer(sorted_tiles).box([kernel.item, 0], [1, TILE]).store(sort_tile(candidates.survival))
    merged = merge_tiles(host, sorted_tiles, tiles)
    with host.kernel("schedule_cut", WORKGROUP, minimum(tiles, 1)) as kernel:
        cut, count = _Cut(plan, kernel), kernel.number(plan.count)
        with loop(0, count, TILE, carry=cut.carried) as first:
            cut.extend(kernel.buffer(merged).box([first], [TILE]).load(SHAPE), first)
        cut.store()
        with loop(0, count, TILE, carry=[cut.ties]) as first:
            cut.apply(plan.candidates(kernel, first, first_time=False))
    return list(plan.results.values())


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
        types = op.result_types(op.scores)
        self.results = {name: allocate(type_, [self.requests]) for name, type_ in types.items()}
        if op.calibrated:
            self.results["survival"] = op.scores
        self._stored = as_column(self.results["survival"])
        self._caps = None if isinstance(op, dspark.Schedule) or op.caps is None else as_column(op.caps)
        if isinstance(op, dspark.Schedule):
            message = f"'step_curve' of dspark.schedule must have at least requests * {self.length + 1} + 1 entries"
            insist(size(op.step_curve, 0) > self.count + self.requests, message)
            self.curve = as_column(op.step_curve)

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


class _Cut:
    """Where admission stops in the sorted survivals, which it is shown a tile at a time."""

    def __init__(self, plan: _Plan, kernel: KernelScope) -> None:
        self._plan, self._kernel, self._requests = plan, kernel, kernel.number(plan.requests)
        most = kernel.number(plan.count)
        if isinstance(plan.op, dspark.Allocate):
            most = clamp(as_index(kernel.buffer(plan.op.budget).read(0)), 0, most)
        self._count = Variable(full((1, 1), most))
        self._tokens = Variable(full((1, 1), self._requests.to(ir.F32Type.get())))
        self._threshold = Variable(full((1, 1), _ABOVE_ALL))  # the last survival that is admitted
        self.ties = Variable(full((1, 1), 0))  # how many that equal it are admitted
        self.carried = [self._count, self._tokens, self._threshold, self.ties]

    def extend(self, ordered: Expr, first: Operand) -> None:
        number, goes_on = _numbers() + first, ordered > 0.0
        if isinstance(self._plan.op, dspark.Schedule):
            curve = self._kernel.buffer(self._plan.op.step_curve)
            old, new = (curve.box([self._requests + first + step], [TILE]).load(SHAPE) for step in (0, 1))
            # The change in throughput, in a form that does not cancel: on a flat curve every candidate is a gain.
            goes_on &= ordered * new + (self._tokens + _sums_before(ordered)) * (new - old) > 0.0
        self._count.set(minimum(self._count, _over_all(where(goes_on, 2**31 - 1, number), "min")))
        taken = number < self._count
        threshold = minimum(self._threshold, _over_all(where(taken, ordered, _ABOVE_ALL), "min"))
        ties = _over_all((taken & (ordered == threshold)).to(integer(32)), "sum")
        self.ties.set(where(threshold == self._threshold, self.ties, 0) + ties)
        self._tokens.set(self._tokens + _over_all(where(taken, ordered, 0.0), "sum"))
        self._threshold.set(threshold)

    def store(self) -> None:
        found: dict[str, Expr] = {"selected_count": self._count, "expected_tokens": self._tokens}
        if isinstance(self._plan.op, dspark.Schedule):
            steps = self._kernel.buffer(self._plan.curve).gather(self._count + self._requests, 0, 1)
            found["expected_throughput"] = self._tokens * steps
        for name, value in found.items():
            self._kernel.buffer(self._plan.results[name]).box([0], [1]).store(value)

    def apply(self, candidates: _Candidates) -> None:
        """A request's length is written by its first draft that is left out, or else by its last."""
        tied = (candidates.survival == self._threshold).to(integer(32))
        left = self.ties - _sums_before(tied)

        def is_admitted(survival: Expr, has_room: Expr) -> Expr:
            return (survival > self._threshold) | (survival == self._threshold) & has_room

        admitted, position = is_admitted(candidates.survival, left > 0), candidates.position
        reached = (position == 0) | is_admitted(candidates.before, left >= 0)
        writes = where(admitted, position == self._plan.length - 1, reached)
        lengths = self._kernel.buffer(self._plan.results["lengths"])
        lengths.scatter(where(writes, candidates.request, -1), position + admitted.to(integer(32)))
        self.ties.set(self.ties - _over_all(tied, "sum"))


def _numbers() -> Expr:
    return iota(SHAPE, 0) * COLUMNS + iota(SHAPE, 1)


def _over_all(values: Expr, kind: str) -> Expr:
    return reduce(reduce(values, kind), kind, axis=0)


def _sums_before(values: Expr) -> Expr:
    rows = reduce(values, "sum")
    return running_sum(values) - values + (running_sum(rows, axis=0) - rows)
