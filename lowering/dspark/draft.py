"""Fused steps of the draft loop: one launch for each position, and one more that writes the tokens out.

A launch finds the previous token among the last one's maxima, gathers its embedding, and keeps the best of each tile
of logits as it leaves the product. So the logits stay in registers, unless the program uses them.
"""

import math

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.dspark.constants import Stream
from trilith.dialect.mlir import ir
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, ceil_div, loop, where
from trilith.language.tiles import Ring, convert, iota
from trilith.lowering.dspark.correction import Correction, Grid
from trilith.lowering.dspark.heads import Head, own_rows
from trilith.lowering.dspark.partial_argmax import PartialArgmax
from trilith.lowering.dspark.sampling import Best, Noise, effective
from trilith.lowering.dspark.schedules import Schedule, for_draft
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
        self._element, vocabulary = op.base_logits.type.element_type, op.base_logits.type.shape[2]
        self._logits = allocate(op.logits.type, [self._requests])  # An allocation that no kernel takes is dropped.
        self._stop = vocabulary if users(op.logits) else op.valid_columns
        schedules = for_draft(host.target, self._element, op.token_embedding.type.shape[1], vocabulary)
        self._grid = Grid(schedules, self._requests, self._stop)
        self._argmax = PartialArgmax(op, self._grid.streams)
        self._head = None if op.head == "vanilla" else Head(op, op.hidden_states, op.token_embedding, host)

    def launch_position(self, step: Expr) -> None:
        if self._head is not None:
            self._head.launch(self._argmax.previous, step)
        for schedule, items in self._grid.launches():
            self._launch_step(schedule, items, step)

    def _launch_step(self, schedule: Schedule, items: Expr, step: Expr) -> None:
        op, shape = self._op, (schedule.rows, schedule.columns)
        rows, columns = shape
        with self._host.kernel("draft_step", schedule.workgroup, items) as kernel:
            share, position = self._grid.share(kernel, schedule), kernel.number(step)
            base, base_ring = kernel.buffer(op.base_logits), Ring(schedule.depth, shape, self._element)
            requests = iota((rows, 1), 0) + share.row
            if self._head is None:
                table, ids = kernel.buffer(op.token_embedding), self._previous(kernel, position, share.row, rows)
            else:
                table, ids = kernel.buffer(self._head.latents), requests
            projection = kernel.buffer(op.projection)
            correction = Correction(
                schedule, projection, op.vocabulary_major, lambda start: table.gather(ids, start, schedule.chunk)
            )
            if op.temperature is not None:
                temperature = effective(kernel.buffer(op.temperature).box([share.row], [rows]).load((rows, 1)))
                noise = Noise(kernel.buffer(op.seed), requests, position + op.first_position, Stream.DRAFT)

            best, extents = Best(shape), [rows, 1, columns]
            with loop(share.first_column, self._stop, share.column_step, carry=best.carried) as column:
                base_ring.fill(base.box([share.row, position + op.first_row, column], extents))
                logits = correction.add_to(base_ring.take().to(ir.F32Type.get()), column)
                if op.valid_columns < self._stop or self._stop % columns:
                    logits = where(iota(shape, 1) < op.valid_columns - column, logits, -math.inf)
                if users(op.logits):
                    kernel.buffer(self._logits).box([share.row, position, column], extents).store(convert(logits))
                if op.temperature is not None:
                    logits = noise.perturb(logits, iota(shape, 1) + column, temperature)
                best.offer(logits, column)
            self._argmax.store(kernel, position, share.stream, share.row, best.key())

    def _previous(self, kernel: KernelScope, position: Expr, row: Expr, rows: int) -> Expr:
        """The rows of `token_embedding` that these requests take."""
        find = own_rows if self._op.anchor_ids is None else self._argmax.previous
        return find(kernel, position, row, rows)

    def finish(self) -> list[Value]:
        op, rows, length = self._op, _FINISHED_ROWS, self._op.length
        tokens = allocate(op.tokens.type, [self._requests])
        embeddings = allocate(op.embeddings.type, [self._requests])
        with self._host.kernel("draft_finish", Workgroup(4), ceil_div(self._requests, rows) * length) as kernel:
            row, position, out = kernel.item // length * rows, kernel.item % length, kernel.buffer(tokens)
            out.box([row, position], [rows, 1]).store(self._argmax.tokens(kernel, position, row, rows).to(out.element))
            if users(op.embeddings):
                previous = self._previous(kernel, position, row, rows)
                with loop(0, op.token_embedding.type.shape[1], _COPIED_COLUMNS) as start:
                    copied = kernel.buffer(op.token_embedding).gather(previous, start, _COPIED_COLUMNS)
                    kernel.buffer(embeddings).box([row, position, start], [rows, 1, _COPIED_COLUMNS]).store(copied)
        return [tokens, self._logits, embeddings]
