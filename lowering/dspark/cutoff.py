"""One workgroup's search for the least logit that top_k, top_p and min_p keep in a row.

Nothing is sorted. A threshold is narrowed down by counting or weighing the logits above a few pivots. Those lie only in
the groups of columns whose maximum is above the threshold too, so the search lists these groups and reads no others.
Every sum has a fixed order, which depends on the row alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from trilith.dialect.layout import next_power_of_two
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.scalars import element_bytes, f32, integer
from trilith.dialect.targets import Target
from trilith.language.arithmetic import Expr, Operand, Variable, exp2, lift, loop, maximum, minimum, when, where
from trilith.language.tiles import (
    Buffer,
    Shared,
    concat,
    full,
    iota,
    reduce,
    rematerialize,
    reshape,
    running_sum,
    transpose,
)
from trilith.lowering.dspark.sampling import Best, Noise, factor_of, log2

_LEAST_GROUP, _MOST_GROUPS = 64, 4096  # A group of 16-bit logits is a cache line.
_LONGEST_TILE, _PER_THREAD = 4096, 16
_WIDE_RUN = VECTOR_BYTES // 4  # of f32
_PIVOT_BITS = 3  # of the threshold, which one pass settles
_FLOOR_PASSES = 2
_ZERO_BITS = {"bf16": 16, "f16": 13, "f32": 0}  # at the end of each such value, as an f32

Measure = Callable[[Sequence[Expr]], Sequence[Expr]]  # for each pivot, how much lies at or above it
Weigh = Callable[[Expr], Operand]  # what a logit adds to that. A higher one adds no less.


@dataclass(frozen=True)
class Groups:
    """How a row is cut up."""

    vocabulary: int
    valid_columns: int

    @property
    def width(self) -> int:
        return max(_LEAST_GROUP, next_power_of_two(self.valid_columns) // _MOST_GROUPS)

    @property
    def count(self) -> int:
        return -(-self.valid_columns // self.width)

    @property
    def tile(self) -> int:
        """The columns that a workgroup reads at once."""
        return min(next_power_of_two(self.count) * self.width, _LONGEST_TILE)

    @property
    def piece(self) -> int:
        """The columns of one gather, at whose multiples every row and every group starts."""
        return math.gcd(self.vocabulary, self.width)

    def warps(self, target: Target) -> int:
        return max(self.tile // (_PER_THREAD * target.lanes), 1)


class Filters(NamedTuple):
    """One request's, or None for those that the op lacks."""

    top_k: Expr | None
    top_p: Expr | None
    min_p: Expr | None
    order: str


class Row:
    """Row `number` of the logits, whose `pieces` are the rows of a matrix.

    `summary(kind, shape)` gives each group's maximum for kind 0, and for kind 1 the sum of its weights against that.
    """

    def __init__(
        self,
        groups: Groups,
        target: Target,
        pieces: Buffer,
        number: Expr,
        summary: Callable[[int, tuple[int, int]], Expr],
        temperature: Expr,
    ) -> None:
        self._groups, self._pieces, self._summary, self._temperature = groups, pieces, summary, temperature
        self._first_piece, self._factor = number * (groups.vocabulary // groups.piece), factor_of(temperature)
        self._warps, self._slots = groups.warps(target), next_power_of_two(groups.count)
        self._threads, self._zero_bits = self._warps * target.lanes, _ZERO_BITS[str(pieces.element)]
        self._list = Shared.allocate((self._slots, 1), integer(32))
        best = self._by_thread(self._maxima(1), "max")
        self.top, negated = _numbers([best, -best], "max")
        self._reached = best.shape[0], -negated  # So many groups reach this value: one in each thread.

    def cutoff(self, filters: Filters) -> Expr:
        """-inf if nothing is dropped."""
        cutoff = Variable(-math.inf)
        with when(self._is_sampled(), carry=[cutoff]):
            least = lift(-math.inf)
            if filters.min_p is not None:
                by_share = self.top + minimum(log2(filters.min_p), 0.0) / self._factor
                least = where(filters.min_p > 0.0, by_share, least)
            if filters.top_k is not None or filters.top_p is not None:
                cutoff.set(
                    self._by_rank_and_mass(filters, least if filters.order == "min_p_first" else lift(-math.inf))
                )
            cutoff.set(maximum(cutoff, least))
        return cutoff.snapshot()

    def draw(self, cutoff: Expr, noise: Noise) -> tuple[Expr, Expr]:
        """The key of a token from those at or above `cutoff`, and the sum of their weights. Both are tiles."""
        floor, shape = where(self._is_sampled(), cutoff, self.top), self._shape()
        best, mass = Best(shape), Variable(full(shape, 0.0))
        with self._listed(self._list_from(floor), [*best.carried, mass]) as (logits, first_column):
            kept = where(logits >= floor, logits, -math.inf)
            mass.set(mass + self._weights(kept))
            best.offer(noise.perturb(kept, first_column + iota(shape, 1), self._temperature), first_column)
        key = _combined([self._by_thread(best.key(), "max", run=1)], "max")
        return key, _combined([self._by_thread(mass, "sum", self._run())], "sum")

    def _is_sampled(self) -> Expr:
        """Otherwise the token is the argmax, and there is no distribution to filter."""
        return (self._temperature > 0.0) & (abs(self.top) < math.inf)

    def _by_rank_and_mass(self, filters: Filters, least: Expr) -> Expr:
        """The cutoff of top_k and top_p, among the logits from `least` on."""
        top_k = lift(0) if filters.top_k is None else filters.top_k
        top_p = lift(1.0) if filters.top_p is None else filters.top_p
        by_rank, by_mass = (top_k > 0) & (top_k < self._groups.valid_columns), top_p < 1.0
        is_bounded = by_rank | (least > -math.inf)

        cutoff = Variable(least)
        with when(by_rank | by_mass, carry=[cutoff]):
            if filters.top_k is not None:
                with when(by_rank, carry=[cutoff]):
                    cutoff.set(maximum(self._floor_by_rank(top_k), least))
            if filters.top_p is not None:
                whole = self._whole_mass()
                with when(~is_bounded, carry=[cutoff]):
                    cutoff.set(self._floor_by_mass(maximum(top_p, 0.0), whole))
            listed = self._list_from(cutoff)
            if filters.top_k is not None:
                with when(by_rank, carry=[cutoff]):
                    cutoff.set(self._narrowed(cutoff, listed, _one, top_k.to(f32())))
            if filters.top_p is not None:
                left = Variable(whole)
                with when(by_mass & is_bounded, carry=[left]):
                    left.set(*self._measure(listed, self._weights)([cutoff]))
                wanted = top_p * (whole if filters.order == "joint" else left)
                with when(by_mass & (left > wanted), carry=[cutoff]):
                    cutoff.set(self._narrowed(cutoff, listed, self._weights, wanted))
        return cutoff.snapshot()

    def _narrowed(self, floor: Expr, listed: Expr, weigh: Weigh, wanted: Expr) -> Expr:
        return _highest(self._measure(listed, weigh), weigh, wanted, floor, self.top, self._zero_bits)

    def _whole_mass(self) -> Expr:
        return _numbers([self._by_thread(self._masses(), "sum")], "sum")[0]

    def _floor_by_rank(self, count: Expr) -> Expr:
        """A value that `count` groups reach, and so as many logits. It need not be the very highest."""

        def counts(pivots: Sequence[Expr]) -> list[Expr]:
            return _numbers([self._by_thread(where(maxima >= each, 1.0, 0.0), "sum") for each in pivots], "sum")

        floor = Variable(where(count <= self._reached[0], self._reached[1], -math.inf))
        with when(count < self._groups.count, carry=[floor]):
            maxima, zero_bits = self._maxima(1), max(self._zero_bits, _ZERO_BITS["f16"])
            floor.set(_highest(counts, _one, count.to(f32()), floor, self.top, zero_bits))
        return floor.snapshot()

    def _floor_by_mass(self, share: Expr, whole: Expr) -> Expr:
        """A value that this share of the mass reaches, by the summaries alone.

        It starts where all the columns together would weigh no more than the rest of the mass, and rises from there.
        """

        def surely_above(pivot: Expr) -> Expr:
            """A group that reaches it has its maximum there, and all the mass that its other columns cannot hold."""
            least = maximum(tops, masses - self._weights(pivot) * (self._groups.width - 1.0))
            return self._by_thread(where(maxima >= pivot, least, 0.0), "sum")

        depth = log2((1.0 - share) * whole / float(self._groups.valid_columns)) / self._factor
        state = [floor := Variable(self.top + depth), step := Variable(-depth)]
        tops, masses = self._weights(maxima := self._maxima(1)), self._masses()
        with loop(0, _FLOOR_PASSES, carry=state):
            step.set(step * 2.0**-_PIVOT_BITS)
            pivots = [floor + step * float(number) for number in range(1, 2**_PIVOT_BITS)]
            for pivot, mass in zip(pivots, _numbers([*map(surely_above, pivots)], "sum"), strict=True):
                floor.set(where(mass > share * whole, pivot, floor))
        return floor.snapshot()

    def _list_from(self, floor: Expr) -> Expr:
        """Lists the groups that reach `floor`, in their order, and gives their number."""
        rematerialize()
        in_warp = self._threads // self._warps * min(max(self._slots // self._threads, 1), _WIDE_RUN)
        maxima = self._maxima(max(self._slots // in_warp, 1))
        chosen = (maxima >= floor) & (maxima > -math.inf)
        counts = reduce(chosen.to(integer(32)), "sum")
        ends = _shared(running_sum(_shared(counts).load(), axis=0))
        places = running_sum(chosen.to(integer(32))) + (ends.load() - counts - 1)
        self._list.scatter(where(chosen, places, -1), _numbered(maxima.shape))
        return ends.lookup(lift(maxima.shape[0] - 1))

    @contextmanager
    def _listed(self, count: Expr, carry: Sequence[Variable]) -> Iterator[tuple[Expr, Expr]]:
        """A loop over tiles of the listed groups' logits, which also gives each piece's first column."""
        groups, (rows, piece) = self._groups, self._shape()
        in_group, row = groups.width // piece, iota((rows, 1), 0)
        with loop(0, count, rows // in_group, carry=carry) as first:
            place = row // in_group + first
            number = self._list.lookup(minimum(place, count - 1)) * in_group + row % in_group
            logits = self._pieces.gather(where(place < count, number + self._first_piece, -1), 0, piece).to(f32())
            columns = where(place < count, groups.valid_columns - number * piece, 0)
            yield where(iota((rows, piece), 1) < columns, logits, -math.inf), number * piece

    def _measure(self, listed: Expr, weigh: Weigh) -> Measure:
        def measure(pivots: Sequence[Expr]) -> list[Expr]:
            sums = [Variable(full((min(self._threads, self._groups.tile), 1), 0.0)) for _ in pivots]
            with self._listed(listed, sums) as (logits, _):
                weights = weigh(logits)
                for total, pivot in zip(sums, pivots, strict=True):
                    total.set(total + self._by_thread(where(logits >= pivot, weights, 0.0), "sum", self._run()))
            return _numbers(sums, "sum")

        return measure

    def _weights(self, logits: Expr) -> Expr:
        """Probabilities, in units of the highest."""
        return exp2((logits - self.top) * self._factor)

    def _maxima(self, rows: int) -> Expr:
        shape = rows, self._slots // rows
        return where(_numbered(shape) < self._groups.count, self._summary(0, shape), -math.inf)

    def _masses(self) -> Expr:
        return self._summary(1, (1, self._slots)) * self._weights(self._maxima(1))

    def _shape(self) -> tuple[int, int]:
        return self._groups.tile // self._groups.piece, self._groups.piece

    def _run(self) -> int:
        return min(self._groups.piece, VECTOR_BYTES // element_bytes(self._pieces.element))

    def _by_thread(self, values: Expr, kind: str, run: int = _WIDE_RUN) -> Expr:
        """A column with a result for each thread. No data moves if the threads hold runs of `run` elements in turn."""
        size = math.prod(values.shape)
        threads = min(self._threads, size)
        run = min(run, size // threads)
        turns = reshape(values, (size // (threads * run), threads * run))
        return reduce(reshape(reduce(turns, kind, axis=0), (threads, run)), kind)


def _one(logits: Expr) -> float:
    return 1.0


def _numbered(shape: Sequence[int]) -> Expr:
    rows, columns = shape
    return iota((rows, columns), 0) * columns + iota((rows, columns), 1)


def _combined(columns: Sequence[Expr], kind: str) -> Expr:
    """Each column, reduced across the workgroup, as one element of a column."""
    rows = [transpose(each) for each in columns]
    rows += rows[-1:] * (next_power_of_two(len(rows)) - len(rows))
    return reduce(_shared(concat(rows, axis=0) if len(rows) > 1 else rows[0]).load(), kind)


def _numbers(columns: Sequence[Expr], kind: str) -> list[Expr]:
    """The same, as scalars that every thread holds."""
    results = _shared(_combined(columns, kind))
    return [results.lookup(lift(number)) for number in range(len(columns))]


def _shared(values: Expr) -> Shared:
    shared = Shared.allocate((values.shape[0], values.shape[1]), values.element)
    shared.store(values)
    return shared


def _count(conditions: Sequence[Expr]) -> Expr:
    return sum([each.to(integer(32)) for each in conditions], start=lift(0))


def _highest(measure: Measure, weigh: Weigh, wanted: Expr, low: Expr, high: Expr, zero_bits: int) -> Expr:
    """A threshold from `low` to `high` that leaves as little above it as it can, but no less than `wanted`.

    It searches the floats that end in `zero_bits` zeros, by their places in the order of those. It ends early
    at a pivot above which no logit can be spared.
    """

    def place_of(value: Expr) -> Expr:
        steps = (abs(value).bitcast(integer(32)) >> zero_bits).to(integer(64))
        return where(value < 0.0, -steps, steps)

    def value_at(place: Expr) -> Expr:
        magnitude = (abs(place).to(integer(32)) << zero_bits).bitcast(f32())
        return where(place < 0, -magnitude, magnitude)

    rematerialize()
    ends = first, last = Variable(place_of(low)), Variable(place_of(high))
    with loop(0, -(-(32 - zero_bits) // _PIVOT_BITS), carry=ends), when(first < last, carry=ends):
        step = ((last - first) >> _PIVOT_BITS) + 1
        pivots = [value_at(minimum(first + step * number, last)) for number in range(1, 2**_PIVOT_BITS)]
        spare = [amount - wanted for amount in measure(pivots)]
        enough = _count([each >= 0.0 for each in spare])
        is_exact = enough > _count([each >= weigh(pivot) for each, pivot in zip(spare, pivots, strict=True)])
        first.set(minimum(first + step * enough.to(integer(64)), last))
        last.set(where(is_exact, first, minimum(first + step - 1, last)))
    return where(first > place_of(low), value_at(first), low)
