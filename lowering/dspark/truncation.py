"""top_k, top_p and min_p, in one pass over the logits.

The first launch summarizes each group of columns. In the second a workgroup finds a row's cutoff and draws its token,
from the few groups that matter. A third, where the logits are a result, writes -inf over those that are dropped.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.dspark.constants import Stream
from trilith.dialect.scalars import f32, integer
from trilith.language.arithmetic import Expr, Operand, clamp, exp2, when, where
from trilith.language.tiles import Box, Buffer, as_index, full, iota, reduce
from trilith.lowering.dspark.buffers import as_matrix, workspace
from trilith.lowering.dspark.cutoff import Filters, Groups, Row
from trilith.lowering.dspark.sampling import Noise, clean, factor_of, log2, temperature_of
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, runtime_assert, size
from trilith.lowering.rules import lowers

# The mass is that of the kept tokens, in units of the highest, and its log is to base 2.
CUTOFF, TOP, LOG_MASS = range(3)


class Place(NamedTuple):
    """Of one row."""

    row: Expr  # among all the rows of the logits
    slot: Operand = 0  # of its results, among its request's
    position: Operand = 0  # of its noise
    is_wanted: Expr | None = None  # Otherwise it is not read, and has no results.


@lowers(dspark.Truncate)
def truncate(op: dspark.Truncate, host: Host) -> list[Value]:
    requests, vocabulary = size(op.logits, 0), op.logits.type.shape[1]
    result = allocate(op.result.type, [requests])
    truncation = Truncation(op, host, op.logits, vocabulary, slots=1, at_once=1)
    truncation.search(lambda kernel, request, _: Place(request))
    truncation.mask(lambda kernel, request, _: Place(request), result)
    return [result]


# Finds one of the rows that a launch takes of each request, by the request and the row's number among those.
Locate = Callable[[KernelScope, Expr, Expr], Place]


class Truncation:
    """Each request has `slots` places for results, and a launch takes `at_once` of its rows."""

    def __init__(
        self, op: dspark.Filtered, host: Host, logits: Value, valid_columns: int, slots: int, at_once: int
    ) -> None:
        self._op, self._host, self._logits, self._at_once = op, host, logits, at_once
        self._groups = groups = Groups(logits.type.shape[-1], valid_columns)
        requests = size(op.temperature, 0)
        self._rows, self._pieces = requests * at_once, as_matrix(logits, groups.piece)
        runtime_assert(size(self._pieces, 0) < 2**31 - 1, f"filters take fewer than 2^31 * {groups.piece} logits")
        self._summaries = workspace(
            f32(), self._rows, 2, -(-valid_columns // groups.tile) * groups.tile // groups.width
        )
        self.keys = workspace(integer(64), requests, slots)  # of the tokens that are drawn
        self.findings = workspace(f32(), requests, 3, slots)  # at CUTOFF, TOP and LOG_MASS

    def search(self, locate: Locate, stream: Stream | None = None) -> None:
        """Finds the cutoffs, and with a `stream` draws the tokens too."""
        self._summarize(locate)
        op, groups, target = self._op, self._groups, self._host.target
        workgroup = Workgroup(groups.warps(target), resident=2)
        with self._each("filter_search", workgroup, locate, parts=1) as (kernel, request, place):
            summaries, temperature = kernel.buffer(self._summaries), temperature_of(kernel, op.temperature, request)

            def summary(kind: int, shape: tuple[int, int]) -> Expr:
                return summaries.box([kernel.item, kind, 0], [1, 1, math.prod(shape)]).load(shape)

            def finding(kind: int) -> Box:
                return kernel.buffer(self.findings).box([request, kind, place.slot], [1] * 3)

            number = clamp(place.row, 0, self._matrix(kernel, self._logits).size(0))  # so that no product overflows
            row = Row(groups, target, kernel.buffer(self._pieces), number, summary, temperature)
            cutoff = row.cutoff(self._filters(kernel, request))
            finding(CUTOFF).store(full((1, 1), cutoff))
            if stream is not None:
                key, mass = row.draw(cutoff, Noise(kernel, op, request, place.position, stream))
                kernel.buffer(self.keys).box([request, place.slot], [1, 1]).store(key)
                finding(TOP).store(full((1, 1), row.top))
                finding(LOG_MASS).store(log2(mass))

    def mask(self, locate: Locate, result: Value) -> None:
        """`result` may be the logits themselves."""
        tile = self._groups.tile
        tiles = -(-self._groups.vocabulary // tile)
        with self._each("filter_mask", self._streaming(), locate, tiles) as (kernel, request, place):
            cutoff = kernel.buffer(self.findings).read(request, CUTOFF, place.slot)
            source, out = (
                self._matrix(kernel, each).box([place.row, kernel.item % tiles * tile], [1, tile])
                for each in (self._logits, result)
            )
            logits = source.load()
            out.store(where(logits.to(f32()) >= cutoff, logits, -math.inf))

    def _summarize(self, locate: Locate) -> None:
        groups = self._groups
        shape, tiles = (groups.tile // groups.width, groups.width), -(-groups.valid_columns // groups.tile)
        with self._each("filter_summarize", self._streaming(), locate, tiles) as (kernel, request, place):
            first = kernel.item % tiles * groups.tile
            loaded = self._matrix(kernel, self._logits).box([place.row, first], [1, groups.tile]).load(shape)
            is_valid = iota(shape, 0) * groups.width + iota(shape, 1) < groups.valid_columns - first
            logits = where(is_valid, clean(loaded), -math.inf)
            summaries = [top := reduce(logits, "max")]
            if self._op.top_p is not None:
                weights = exp2((logits - top) * factor_of(temperature_of(kernel, self._op.temperature, request)))
                summaries.append(where(top > -math.inf, reduce(weights, "sum"), 0.0))
            for kind, each in enumerate(summaries):
                origin: list[Operand] = [kernel.item // tiles, kind, kernel.item % tiles * shape[0]]
                kernel.buffer(self._summaries).box(origin, [1, 1, shape[0]]).store(each)

    @contextmanager
    def _each(
        self, name: str, workgroup: Workgroup, locate: Locate, parts: int
    ) -> Iterator[tuple[KernelScope, Expr, Place]]:
        """A launch with `parts` workgroups for each row that is wanted."""
        with self._host.kernel(name, workgroup, self._rows * parts) as kernel:
            request = kernel.item // (parts * self._at_once)
            place = locate(kernel, request, kernel.item // parts % self._at_once)
            with nullcontext() if place.is_wanted is None else when(place.is_wanted):
                yield kernel, request, place

    def _streaming(self) -> Workgroup:
        """With twice the loads in flight in each thread."""
        return Workgroup(max(self._groups.warps(self._host.target) // 2, 1))

    @staticmethod
    def _matrix(kernel: KernelScope, logits: Value) -> Buffer:
        return kernel.buffer(logits, logits.type.rank - 1)

    def _filters(self, kernel: KernelScope, request: Expr) -> Filters:
        op = self._op
        top_k, top_p, min_p = (
            None if each is None else kernel.buffer(each).read(request) for each in (op.top_k, op.top_p, op.min_p)
        )
        return Filters(None if top_k is None else as_index(top_k), top_p, min_p, op.filter_order)
