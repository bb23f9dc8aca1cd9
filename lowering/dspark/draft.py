"""Fused steps of the draft loop: one launch for each position, and one more that writes the tokens out.

A launch finds the previous token among the last one's maxima, gathers its embedding, and keeps the best of each tile
of logits as it leaves the product. So the logits stay in registers, unless the program uses them. With
filters the launch only writes the logits, and those of `truncation.py` draw the token.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.dspark.constants import Stream
from trilith.dialect.scalars import element_bytes, f32
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, Variable, ceil_div, loop, when, where
from trilith.language.tiles import Buffer, await_previous, bound, convert, iota, unsigned
from trilith.lowering.dspark.buffers import workspace
from trilith.lowering.dspark.correction import Correction, Grid, Share
from trilith.lowering.dspark.heads import Head, own_rows
from trilith.lowering.dspark.partial_argmax import Drafted, PartialArgmax
from trilith.lowering.dspark.sampling import Best, Noise, effective
from trilith.lowering.dspark.schedules import DraftSchedule, for_draft
from trilith.lowering.dspark.truncation import Place, Truncation
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, index, size
from trilith.lowering.rules import lowers
from trilith.passes.rewriting import clone

_FINISHED_ROWS, _COPIED_COLUMNS = 64, 64


@lowers(dspark.FusedSteps)
def draft(op: dspark.FusedSteps, host: Host) -> list[Value]:
    drafter, first = _Drafter(op, host), index(0)
    drafter.launch_position(first)
    launches = sorted(users(first.value), key=list(op.operation.block.operations).index)
    for position in range(1, op.length):
        for launch in launches:
            clone(launch, {first.value: index(position).value})
    return drafter.finish()


class _Drafter:
    def __init__(self, op: dspark.FusedSteps, host: Host) -> None:
        self._op, self._host, self._requests = op, host, size(op.base_logits, 0)
        element, vocabulary = op.token_embedding.type.element_type, op.base_logits.type.shape[2]
        self._logits = allocate(op.logits.type, [self._requests])  # An allocation that no kernel takes is dropped.
        self._stop = vocabulary if users(op.logits) else op.valid_columns
        schedules = for_draft(host.target, element, op.token_embedding.type.shape[1], vocabulary)
        self._grid = Grid(schedules, self._requests, self._stop)
        # Logits that only the filters read share one place, which may stay in the L2 cache.
        self._written = self._logits if users(op.logits) else workspace(f32(), self._requests, 1, vocabulary)
        self._truncation = None
        if op.has_filters:
            self._truncation = Truncation(op, host, self._written, op.valid_columns, slots=op.length, at_once=1)
            self._drafted = Drafted(op, self._truncation.keys)
        else:
            self._drafted = PartialArgmax(op, self._grid.streams, schedules[0].streams_at_once)
        self._head = None if op.head == "vanilla" else Head(op, op.hidden_states, op.token_embedding, host)

    def launch_position(self, step: Expr) -> None:
        if self._head is not None:
            self._head.launch(self._drafted.previous, step)
        for schedule, items in self._grid.launches():
            self._launch_step(schedule, items, step)

        def locate(kernel: KernelScope, request: Expr, _: Expr) -> Place:
            position, rows = kernel.number(step), self._written.type.shape[1]
            return Place(request * rows + position % rows, position, position + self._op.first_position)

        if self._truncation is not None:
            self._truncation.search(locate, Stream.DRAFT)
            if users(self._op.logits):
                self._truncation.mask(locate, self._logits)

    def _launch_step(self, schedule: DraftSchedule, items: Expr, step: Expr) -> None:
        op, rows = self._op, schedule.rows
        with self._host.kernel("draft_step", schedule.workgroup, items) as kernel:
            share, position = self._grid.share(kernel, schedule), kernel.number(step)
            if schedule.workgroup.producer_registers:  # It fills the rings while the position before ends.
                with when(position == 0):  # No launch of the draft writes the projection or the base logits.
                    await_previous(for_producer=True)
                await_previous()
            base = kernel.buffer(op.base_logits)
            if self._head is None:
                table, ids = kernel.buffer(op.token_embedding), self._previous(kernel, position, share.row, rows)
            else:
                table, ids = kernel.buffer(self._head.latents), own_rows(kernel, position, share.row, rows)
            sweep = _Sweep(op, schedule, share, position, base, kernel.buffer(op.projection), table, ids)

            def write(logits: Expr, column: Expr) -> None:
                origin = share.row, position if users(op.logits) else 0, column
                kernel.buffer(self._written).box(origin, [rows, 1, schedule.columns]).store(convert(logits))

            if not isinstance(self._drafted, PartialArgmax):
                with sweep.tiles(self._stop) as (logits, column):
                    write(logits, column)
                return
            if op.temperature is not None:
                temperature = effective(kernel.buffer(op.temperature).box([share.row], [rows]).load((rows, 1)))
                noise = Noise(kernel, op, share.row, position + op.first_position, Stream.DRAFT, rows)
            best = Best(shape := (rows, schedule.columns))
            with sweep.tiles(self._stop, best.carried) as (logits, column):
                if users(op.logits):
                    write(logits, column)
                if op.temperature is not None:
                    logits = noise.perturb(logits, iota(shape, 1) + column, temperature)
                best.offer(logits, column, sweep.backwards)
            self._drafted.store(kernel, position, share.stream, share.row, best.key())

    def _previous(self, kernel: KernelScope, position: Expr, row: Expr, rows: int) -> Expr:
        """The rows of `token_embedding` that these requests take."""
        find = own_rows if self._op.anchor_ids is None else self._drafted.previous
        return find(kernel, position, row, rows)

    def finish(self) -> list[Value]:
        op, rows, length = self._op, _FINISHED_ROWS, self._op.length
        tokens = allocate(op.tokens.type, [self._requests])
        embeddings = allocate(op.embeddings.type, [self._requests])
        with self._host.kernel("draft_finish", Workgroup(4), ceil_div(self._requests, rows) * length) as kernel:
            row, position, out = kernel.item // length * rows, kernel.item % length, kernel.buffer(tokens)
            out.box([row, position], [rows, 1]).store(self._drafted.tokens(kernel, position, row, rows).to(out.element))
            if users(op.embeddings):
                previous = self._previous(kernel, position, row, rows)
                with loop(0, op.token_embedding.type.shape[1], _COPIED_COLUMNS) as start:
                    copied = kernel.buffer(op.token_embedding).gather(previous, start, _COPIED_COLUMNS)
                    kernel.buffer(embeddings).box([row, position, start], [rows, 1, _COPIED_COLUMNS]).store(copied)
        return [tokens, self._logits, embeddings]


class _Sweep:
    """One workgroup's pass over its tiles of the vocabulary. Its requests' latents are the rows `ids` of `table`."""

    def __init__(
        self,
        op: dspark.FusedSteps,
        schedule: DraftSchedule,
        share: Share,
        position: Expr,
        base: Buffer,
        projection: Buffer,
        table: Buffer,
        ids: Expr,
    ) -> None:
        self._op, self._schedule, self._share, self._position, self._base = op, schedule, share, position, base
        self._ring = schedule.base_ring(base.element, table.element)
        self.backwards = position % 2 == 1 if schedule.alternating else None
        projection_bytes = max(math.prod(op.projection.type.shape) * element_bytes(table.element), 1)
        percent = min(schedule.cached_megabytes * 10**8 // projection_bytes, 100) if schedule.cached_megabytes else 100
        is_request = iota((schedule.rows, 1), 0) + share.row < base.size(0)
        embeddings = partial(table.gather, ids, columns=schedule.chunk)
        has_requests = bound(is_request) if schedule.skips_padding and schedule.multiply.method.warps == 1 else None
        self._correction = Correction(schedule, projection, op.vocabulary_major, embeddings, percent, has_requests)

    @contextmanager
    def tiles(self, stop: int, carry: Sequence[Variable] = ()) -> Iterator[tuple[Expr, Expr]]:
        """A loop that gives the corrected logits of each tile before column `stop`, and its first column."""
        op, share, rows, columns = self._op, self._share, self._schedule.rows, self._schedule.columns
        if self.backwards is not None:
            last = stop - 1 - (stop - 1 - share.first_column) % share.column_step
            ends = last // columns + share.stream  # the sum of the first tile's number and the last one's
        with loop(share.first_column, stop, share.column_step, carry=carry) as column:
            if self.backwards is not None:
                column = unsigned(where(self.backwards, ends - column // columns, column // columns)) * columns
            base = self._base.box([share.row, self._position + op.first_row, column], [rows, 1, columns])
            self._ring.fill(base.cached(0 if self._schedule.cached_megabytes else 100))
            logits = self._correction.add_to(self._ring.take().to(f32()), column)
            if op.valid_columns < stop or stop % columns:
                logits = where(iota((rows, columns), 1) < op.valid_columns - column, logits, -math.inf)
            yield logits, column
