"""A chunk's decayed keys and queries, and their products, from one decay factor for each element.

Under a bounded gate, the decay through half a chunk fits the range of bf16, once each operand is in a unit that makes
its norm about 1 and the range is centred. So each row is multiplied or divided by its decay from the start of its half.
Any other boundary is then one factor for each channel away.

A thread takes a run of consecutive tokens in turn, so the running sum of the gates costs one exchange, and the results
go straight to global memory.
"""

import math
from collections.abc import Iterator
from functools import reduce as combine

from trilith.dialect import kda
from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import LOG2_E, Expr, Operand, Variable, absolute, exp2, maximum, when, where
from trilith.language.tiles import Shared, bound, concat, fold, full, iota, part, reduce, reshape, schedule_barrier
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.decay import row_numbers
from trilith.lowering.kda.inputs import squares, squares_by_product
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.triangles import below_diagonal
from trilith.lowering.kda.units import Unit, power_of_two

_HALF = CHUNK // 2
_RUN = 8  # tokens
_RUNS = CHUNK // _RUN
_SAFE_GATE = -5.0
_RANGE = 232  # bits, of bf16's 254. The rest is for elements that are small beside their vector's norm.
_ORDINARY = 2.0**10  # A row keeps the unit 1 if its squared norm lies between this and its inverse.
_LEAST_UNIT = 2.0**-116  # whose inverse stays finite beside the norm's factor
_PART_WIDTH = 8  # channels. With so few at a time a row takes just two lanes, which share the work on its norm.


def fits_halves(op: kda.Prepare) -> bool:
    is_bounded = op.gate_form == "bounded" or op.safe_gate
    return is_bounded and str(op.q.type.element_type) == "bf16" and _half_bits(op) <= _RANGE


def _half_bits(op: kda.Prepare) -> float:
    """How far half a chunk can decay."""
    return float(-(op.lower_bound if op.gate_form == "bounded" else _SAFE_GATE) * LOG2_E * _HALF)


def by_halves(channels: Channels) -> tuple[Expr, Expr]:
    element, decays = channels.element, _Decays(channels)
    queries, keys = (channels.rings[name].consume() for name in "qk")  # Their centred forms take their places.
    q_rows, k_rows = _Rows(channels, "q", queries, channels.op.scale), _Rows(channels, "k", keys, 1.0)
    undone = Shared.allocate(keys.shape, element)
    results = channels.boxes("queries", "read_keys", "write_keys")
    from_start, (to_end, rest), off_centre = decays.from_start(), decays.to_end(), 2.0**-decays.centre
    for token, exponents in enumerate(decays.exponents()):
        (q, q_unit), (k, k_unit), factors = q_rows.of(token), k_rows.of(token), exp2(exponents)
        q, k, raised = (each.to(element) for each in (q * factors, k * factors, k * exp2(-exponents)))
        for tile, rows in ((queries, q), (keys, k), (undone, raised)):
            tile.store_strided(rows, token)
        decayed = q * off_centre * q_unit * from_start, k * off_centre * k_unit * from_start
        for box, rows in zip(results, (*decayed, raised * to_end * rest * k_unit), strict=True):
            if box is not None:
                box.store_strided(rows, token)

    within = [channels.multiply(rows, undone.T) for rows in (queries, keys)]
    earlier = undone.part((0, 0), (_HALF, undone.shape[1])) * decays.to_middle()
    scores, overlaps = below_diagonal(within[0].wait(), inclusive=True).to(element), within[1].wait()
    if channels.schedule.holds_operands:
        schedule_barrier(overlaps)  # or the operands of all four products would be held at once
    stored = shared(earlier)
    across = [channels.multiply(rows, stored.T) for rows in (queries, keys)]
    scores, overlaps = _joined(scores, across[0].wait() * off_centre), _joined(overlaps, across[1].wait() * off_centre)
    channels.release()
    columns = k_rows.units.T.load()
    overlaps = overlaps * k_rows.units.load().to(f32()) * columns.to(f32())
    return scores * q_rows.units.load() * columns, below_diagonal(overlaps)


class _Rows:
    """The queries or the keys, normalised and scaled. Each has a unit in which its norm is near 1."""

    def __init__(self, channels: Channels, name: str, raw: Shared, scale: float) -> None:
        mantissa, power = math.frexp(scale) if scale != 1 else (1.0, 0)
        if channels.schedule.in_blocks:
            parts = [raw.load()]
            total = squares_by_product(channels.schedule.block_multiply, parts[0], raw)
        else:
            parts = [raw.part((0, column), (CHUNK, _PART_WIDTH)) for column in range(0, raw.shape[1], _PART_WIDTH)]
            total = squares(*parts)
        factors, units = Variable(channels.usual_factors(name, total) * mantissa), Variable(full((CHUNK, 1), 1.0))
        squared = total * factors * factors
        is_extreme = ~((squared >= 1 / _ORDINARY) & (squared <= _ORDINARY))
        with when(bound(is_extreme), carry=[factors, units]):
            top = reduce(combine(maximum, map(absolute, parts)), "max").to(f32())
            factors.set(where(is_extreme, channels.any_factors(name, total, *parts) * mantissa, factors))
            size = top * absolute(factors)
            units.set(where(is_extreme & (size > 0.0), maximum(power_of_two(size), _LEAST_UNIT), 1.0))
        self._raw, self._factors = raw, shared(Unit(units).inverse * factors)
        self.units = shared((units * 2.0**power).to(raw.element))

    def of(self, token: int) -> tuple[Expr, Expr]:
        """That row of each run in f32, and its unit."""
        raw, factors, units = (each.load_strided(_RUN, token) for each in (self._raw, self._factors, self.units))
        return raw.to(f32()) * factors, units


class _Decays:
    """What the runs need to know of each other. For each channel, one thread works it out."""

    def __init__(self, channels: Channels) -> None:
        self.centre = centre = float(round(_half_bits(channels.op) / 2))
        self._gates = channels.log_decays(LOG2_E)
        totals = shared(fold(self._gates * where(row_numbers() < channels.tokens, 1.0, 0.0), _RUN))
        self._starts = Shared.allocate(totals.shape, totals.element)
        halves = [full((1, totals.shape[1]), 0.0)] * 2
        for run in range(_RUNS):
            half = run * _RUN // _HALF
            self._starts.store_strided(halves[half] + centre, run)
            halves[half] += totals.load_strided(_RUNS, run)
        first, second = halves
        channels.store_decays(exp2(first + second))

        def factor(log: Expr) -> Shared:
            return shared(exp2(log).to(channels.element))

        rest = where(first + second < -centre, -centre, 0.0)
        self._first, self._both, self._rest = factor(first), factor(first + second + (centre - rest)), factor(rest)
        self._middle, self._second = factor(first + centre), factor(second + centre)

    def exponents(self) -> Iterator[Expr]:
        """For each token of the runs, the centred log of its decay from the start of its half."""
        total, width = self._starts.load(), self._starts.shape[1]
        runs = reshape(self._gates, (_RUNS, _RUN * width))
        for token in range(_RUN):
            total = total + part(runs, (0, token * width), (_RUNS, width))
            yield total

    def from_start(self) -> Expr:
        """For each run, the decay from the chunk's start to its half's."""
        return _by_half(1.0, self._first.load())

    def to_middle(self) -> Expr:
        """The centred decay across the first half."""
        return self._middle.load()

    def to_end(self) -> tuple[Expr, Expr]:
        """For each run, the centred decay from its half's start to the chunk's end. One factor would lack the range."""
        return _by_half(self._both.load(), self._second.load()), _by_half(self._rest.load(), 1.0)


def _by_half(first: Operand, second: Operand, rows: int = _RUNS) -> Expr:
    return where(iota((rows, 1), 0) < rows // 2, first, second)


def _joined(within: Expr, across: Expr) -> Expr:
    """The products within each half, with those of the second half's rows and the first half's keys."""
    left, right = (part(within, (0, column), (CHUNK, _HALF)) for column in (0, _HALF))
    return concat([_by_half(left, across.to(within.element), CHUNK), right])
