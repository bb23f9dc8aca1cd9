"""A draft step on a part of the vocabulary. Its scores are formed as in `draft.py`, so that the same column wins."""

import math

from trilith.dialect import dspark
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.dspark.constants import Stream
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, Variable, ceil_div, constant, loop, maximum, minimum, where
from trilith.language.tiles import convert, full, iota, reduce
from trilith.lowering.dspark.correction import Correction, Grid
from trilith.lowering.dspark.sampling import Best, Noise, effective
from trilith.lowering.dspark.schedules import for_draft
from trilith.lowering.host import Host, Workgroup, allocate, runtime_assert, size
from trilith.lowering.rules import lowers

_MERGED = 4, 128  # requests, and streams of each


@lowers(dspark.Nominate)
def nominate(op: dspark.Nominate, host: Host) -> list[Value]:
    requests, element, vocabulary = size(op.latent, 0), op.latent.type.element_type, op.logits.type.shape[1]
    runtime_assert(
        Expr(op.position) < size(op.base_logits, 1), "'position' of dspark.nominate must lie within the block"
    )
    schedule = for_draft(host.target, element, op.latent.type.shape[1], vocabulary)[-1]
    grid, shape = Grid([schedule], requests, vocabulary), (schedule.rows, schedule.columns)
    by_stream = allocate(tensor_type([None, None], integer(64)), [requests, grid.streams])
    logits, ((_, items),) = allocate(op.logits.type, [requests]), grid.launches()

    with host.kernel("dspark_nominate", schedule.workgroup, items) as kernel:
        share = grid.share(kernel, schedule)
        position, first = kernel.number(Expr(op.position)), kernel.number(Expr(op.first_column))
        base, latent, projection = map(kernel.buffer, (op.base_logits, op.latent, op.projection))
        rows, ring = iota((schedule.rows, 1), 0) + share.row, schedule.base_ring(base.element, element)
        correction = Correction(
            schedule, projection, op.vocabulary_major, lambda start: latent.gather(rows, start, schedule.chunk)
        )
        if op.temperature is not None:
            temperature = effective(kernel.buffer(op.temperature).box([share.row], [shape[0]]).load((shape[0], 1)))
            noise = Noise(kernel, op, share.row, position, Stream.DRAFT, schedule.rows)

        best, valid = Best(shape), minimum(op.valid_columns - first, vocabulary)
        with loop(share.first_column, vocabulary, share.column_step, carry=best.carried) as column:
            ring.fill(base.box([share.row, position, column], [schedule.rows, 1, schedule.columns]))
            scores = correction.add_to(ring.take().to(ir.F32Type.get()), column)
            scores = where(iota(shape, 1) < valid - column, scores, -math.inf)
            if users(op.logits):
                kernel.buffer(logits).box([share.row, column], shape).store(convert(scores))
            if op.temperature is not None:
                scores = noise.perturb(scores, iota(shape, 1) + (column + first), temperature)
            best.offer(scores, column)
        keys = best.key() - first.to(integer(64))
        kernel.buffer(by_stream).box([share.row, share.stream], rows.shape).store(keys)
    return [_greatest(by_stream, op.keys.type, host), logits]


def _greatest(by_stream: Value, like: ir.Type, host: Host) -> Value:
    requests, (rows, streams) = size(by_stream, 0), _MERGED
    result = allocate(like, [requests])
    with host.kernel("dspark_nominee", Workgroup(4), ceil_div(requests, rows)) as kernel:
        keys, best = kernel.buffer(by_stream), Variable(full(_MERGED, constant(0, integer(64))))
        with loop(0, keys.size(1), streams, carry=[best]) as first:
            best.set(maximum(best, keys.box([kernel.item * rows, first], _MERGED).load()))
        kernel.buffer(result).box([kernel.item * rows], [rows]).store(reduce(best, "max"))
    return result
