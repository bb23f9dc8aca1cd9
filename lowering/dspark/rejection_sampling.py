"""The target's token at each position: its own choice, or what rejection sampling makes of the draft.

Rows of logits are cut into pieces, a warp to each, so that a single request fills the chip. The first launch finds
each piece's argmax and its share of the softmax's denominator, and the second joins them and runs the acceptance tests.
Two more sample the residual of each request's first rejected draft.

With filters, the launches of `truncation.py` do the target's part of the first, which then reads only the draft's.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.dspark.constants import Stream
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32, integer
from trilith.language.arithmetic import (
    Expr,
    Variable,
    clamp,
    compare,
    exp2,
    lift,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from trilith.language.tiles import as_index, full, iota, reduce
from trilith.lowering.dspark.buffers import workspace
from trilith.lowering.dspark.packing import check_offsets, row_range
from trilith.lowering.dspark.sampling import Best, Noise, clean, column_of, factor_of, is_possible, log2, temperature_of
from trilith.lowering.dspark.truncation import CUTOFF, LOG_MASS, TOP, Place, Truncation
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_WARP = Workgroup(1)
_RUN, _MOST_PIECES, _LEAST_TILES = 16, 32, 2
_TARGET, _DRAFT = range(2)
_LOWEST = -3e38  # stands in for a maximum of -inf, from which nothing can be subtracted


@lowers(dspark.Judge)
def rejection_sample(op: dspark.Judge, host: Host) -> list[Value]:
    check_offsets(op)
    sampler = _RejectionSampler(op, host)
    if op.has_filters:
        sampler.truncate()
    if sampler.rejects or not op.has_filters:
        sampler.scan()
    sampler.decide()
    if sampler.rejects:
        sampler.resample()
    return [sampler.tokens]


class _Denominator:
    """A softmax's running maximum, and the sum of the powers below it."""

    def __init__(self, columns: int, temperature: Expr) -> None:
        self._factor = factor_of(temperature)
        self._top, self._powers = Variable(full((1, 1), _LOWEST)), Variable(full((1, columns), 0.0))
        self.carried = [self._top, self._powers]

    def add(self, logits: Expr) -> None:
        top = maximum(self._top, reduce(logits, "max"))
        self._powers.set(self._powers * exp2((self._top - top) * self._factor) + exp2((logits - top) * self._factor))
        self._top.set(top)

    def parts(self) -> tuple[Expr, Expr]:
        return self._top, reduce(self._powers, "sum")


class _RejectionSampler:
    def __init__(self, op: dspark.Judge, host: Host) -> None:
        self._op, self._host, self._requests = op, host, size(op.draft_tokens, 0)
        self._length, self._columns = op.draft_tokens.type.shape[1], host.target.lanes * _RUN
        tiles = -(-op.valid_columns // self._columns)
        self._span = max(-(-tiles // _MOST_PIECES), _LEAST_TILES) * self._columns
        self._pieces, self._rows = -(-op.valid_columns // self._span), self._length + 1
        self.rejects = op.draft_logits is not None and self._length > 0
        self.tokens = allocate(op.result.type, [self._requests])
        self._keys = workspace(integer(64), self._requests, self._rows, self._pieces)
        # The target's and then the draft's: logits, temperatures, and for each piece its maximum and its sum.
        self._sides = [(op.target_logits, op.temperature), (op.draft_logits, op.draft_temperature)] * self.rejects
        self._parts = workspace(f32(), self._requests, 2, 2, self._rows, self._pieces)
        self._drafted = workspace(f32(), self._requests, 2, self._rows)  # their logits of each draft
        self._totals = workspace(f32(), self._requests, 2, 2, self._rows)  # `_parts`, joined
        self._rejected = workspace(integer(32), self._requests)  # the position whose residual is sampled, or -1
        self._truncation: Truncation | None = None

    def truncate(self) -> None:
        def locate(kernel: KernelScope, request: Expr, position: Expr) -> Place:
            row = self._first_row(kernel, request) + position
            return Place(row, position, position, position <= self._verified(kernel, request))

        op, rows = self._op, self._rows
        self._truncation = Truncation(op, self._host, op.target_logits, op.valid_columns, slots=rows, at_once=rows)
        self._truncation.search(locate, Stream.TARGET)

    def scan(self) -> None:
        op, pieces = self._op, self._pieces
        with self._host.kernel("judge_scan", _WARP, self._requests * (self._rows * pieces)) as kernel:
            request, position = kernel.item // (self._rows * pieces), kernel.item // pieces % self._rows
            piece, best = kernel.item % pieces, Best((1, self._columns))
            sums = {
                side: _Denominator(self._columns, temperature_of(kernel, temperatures, request))
                for side, (_, temperatures) in enumerate(self._sides)
                if side == _DRAFT or not op.has_filters
            }
            if op.temperature is not None and not op.has_filters:
                noise = Noise(kernel, op, request, position, Stream.TARGET)
                temperature = temperature_of(kernel, op.temperature, request)
            verified, carried = self._verified(kernel, request), [v for each in sums.values() for v in each.carried]
            if op.has_filters:
                with self._tiles(piece, position < verified, carried) as column:
                    sums[_DRAFT].add(self._load(kernel, _DRAFT, request, position, column))
            else:
                with self._tiles(piece, position <= verified, [*best.carried, *carried]) as column:
                    logits = self._load(kernel, _TARGET, request, position, column)
                    if self.rejects:
                        sums[_TARGET].add(logits)
                        sums[_DRAFT].add(self._load(kernel, _DRAFT, request, position, column))
                    if op.temperature is not None:
                        logits = noise.perturb(logits, iota((1, self._columns), 1) + column, temperature)
                    best.offer(logits, column)
                kernel.buffer(self._keys).box([request, position, piece], [1] * 3).store(best.key())
            for side in range(len(self._sides)):
                for kind, value in enumerate(sums[side].parts() if side in sums else ()):
                    kernel.buffer(self._parts).box([request, side, kind, position, piece], [1] * 5).store(value)
                with when(piece == 0):
                    token = as_index(kernel.buffer(op.draft_tokens).read(request, position))
                    drafted = self._logits(kernel, side, request, position, token, 1)
                    kernel.buffer(self._drafted).box([request, side, position], [1] * 3).store(drafted)

    def decide(self) -> None:
        rows, pieces = next_power_of_two(self._rows), next_power_of_two(self._pieces)
        with self._host.kernel("judge_decide", _WARP, self._requests) as kernel:
            request, position, out = kernel.item, iota((rows, 1), 0), kernel.buffer(self.tokens)
            verified = self._verified(kernel, request)
            if self._truncation:
                keys = kernel.buffer(self._truncation.keys).box([request, 0], [1, rows]).load((rows, 1))
            else:
                keys = reduce(kernel.buffer(self._keys).box([request, 0, 0], [1, rows, pieces]).load(), "max")
            tokens = column_of(keys)
            if self.rejects:
                drafts = as_index(kernel.buffer(self._op.draft_tokens).box([request, 0], [1, rows]).load((rows, 1)))
                (target, target_sampled), (draft, draft_sampled) = (self._chances(kernel, side) for side in (0, 1))
                tested = (position < verified) & compare("below", drafts, self._op.valid_columns)
                tested &= target_sampled & draft_sampled
                noise = Noise(kernel, self._op, request, position, Stream.ACCEPTANCE)
                passed = tested & (draft - target <= noise.exponential(0))
                stop = reduce(where(passed, rows, position), "min", axis=0)
                rejected = reduce(where(tested & (position == stop), position, -1), "max", axis=0)
                kernel.buffer(self._rejected).box([request], [1]).store(rejected)
                tokens = where(position < stop, drafts, tokens)
            out.box([request, 0], [1, rows]).store(where(position <= verified, tokens, -1).to(out.element))

    def _chances(self, kernel: KernelScope, side: int) -> tuple[Expr, Expr]:
        """log2 of the probability that this side gives each draft, and whether it samples at all."""
        request, rows, pieces = kernel.item, next_power_of_two(self._rows), next_power_of_two(self._pieces)
        temperature = temperature_of(kernel, self._sides[side][1], request)
        parts, factor = kernel.buffer(self._parts), factor_of(temperature)
        if self._truncation and side == _TARGET:
            findings = kernel.buffer(self._truncation.findings)
            top, total = (findings.box([request, kind, 0], [1, 1, rows]).load((rows, 1)) for kind in (TOP, LOG_MASS))
        else:
            tops, sums = (parts.box([request, side, kind, 0, 0], [1, 1, 1, rows, pieces]).load() for kind in (0, 1))
            tops = where(iota((rows, pieces), 1) < self._pieces, tops, _LOWEST)
            top = reduce(tops, "max")
            total = log2(reduce(sums * exp2((tops - top) * factor), "sum"))
        for kind, value in enumerate((top, total)):
            kernel.buffer(self._totals).box([request, side, kind, 0], [1, 1, 1, rows]).store(value)
        drafted = kernel.buffer(self._drafted).box([request, side, 0], [1, 1, rows]).load((rows, 1))
        return (drafted - top) * factor - total, temperature > 0.0

    def resample(self) -> None:
        """Where rounding leaves no residual, the target's own choice stays."""
        op, pieces = self._op, self._pieces
        keys = workspace(integer(64), self._requests, pieces)
        with self._host.kernel("judge_residual", _WARP, self._requests * pieces) as kernel:
            request, piece, best = kernel.item // pieces, kernel.item % pieces, Best((1, self._columns))
            position, totals = kernel.buffer(self._rejected).read(request), kernel.buffer(self._totals)
            noise = Noise(kernel, op, request, position, Stream.RESIDUAL)
            factors = [factor_of(temperature_of(kernel, each, request)) for _, each in self._sides]
            tops, sums = ([totals.read(request, side, kind, position) for side in (0, 1)] for kind in (0, 1))
            with self._tiles(piece, position >= 0, best.carried) as column:
                target, draft = (
                    exp2(
                        (self._load(kernel, side, request, position, column) - tops[side]) * factors[side] - sums[side]
                    )
                    for side in (_TARGET, _DRAFT)
                )
                # A draft row of nothing but -inf has no distribution, and its NaNs count as zeros.
                residual = log2(maximum(target - maximum(draft, 0.0), 0.0))
                best.offer(residual - log2(noise.exponential(iota((1, self._columns), 1) + column)), column)
            kernel.buffer(keys).box([request, piece], [1, 1]).store(best.key())

        with self._host.kernel("judge_replace", _WARP, self._requests) as kernel:
            request, out = kernel.item, kernel.buffer(self.tokens)
            key = reduce(kernel.buffer(keys).box([request, 0], [1, next_power_of_two(pieces)]).load(), "max")
            place = out.box([request, kernel.buffer(self._rejected).read(request)], [1, 1])
            place.store(where(is_possible(key), column_of(key).to(out.element), place.load()))

    def _verified(self, kernel: KernelScope, request: Expr) -> Expr:
        """-1 for a request that has no rows."""
        verified = lift(self._length)
        if self._op.lengths is not None:
            verified = clamp(as_index(kernel.buffer(self._op.lengths).read(request)), 0, self._length)
        return verified if self._op.cu_seqlens is None else minimum(verified, self._packed(kernel, request)[1] - 1)

    def _first_row(self, kernel: KernelScope, request: Expr) -> Expr:
        """Among all the rows of the target's logits."""
        return request * self._rows if self._op.cu_seqlens is None else self._packed(kernel, request)[0]

    def _packed(self, kernel: KernelScope, request: Expr) -> tuple[Expr, Expr]:
        offsets = kernel.buffer(self._op.cu_seqlens)
        return row_range(offsets.read(request), offsets.read(request + 1))

    @contextmanager
    def _tiles(self, piece: Expr, wanted: Expr, carried: list[Variable]) -> Iterator[Expr]:
        stop = where(wanted, minimum((piece + 1) * self._span, self._op.valid_columns), 0)
        with loop(piece * self._span, stop, self._columns, carry=carried) as column:
            yield column

    def _load(self, kernel: KernelScope, side: int, request: Expr, position: Expr, column: Expr) -> Expr:
        loaded = self._logits(kernel, side, request, position, column, self._columns)
        return where(iota((1, self._columns), 1) < self._op.valid_columns - column, loaded, -math.inf)

    def _logits(self, kernel: KernelScope, side: int, request: Expr, position: Expr, column: Expr, count: int) -> Expr:
        """In f32, with -inf for NaN and for those that the filters drop."""
        source = kernel.buffer(self._op.target_logits if side == _TARGET else self._op.draft_logits)
        is_packed = side == _TARGET and self._op.cu_seqlens is not None
        row = [self._first_row(kernel, request) + position] if is_packed else [request, position]
        loaded = source.box([*row, column], [*[1] * len(row), count]).load()
        if not (self._truncation and side == _TARGET):
            return clean(loaded)
        wide, cutoff = loaded.to(f32()), kernel.buffer(self._truncation.findings).read(request, CUTOFF, position)
        return where(wide >= cutoff, wide, -math.inf)
