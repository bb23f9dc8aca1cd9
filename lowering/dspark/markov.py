"""One Markov correction, with its logits written out."""

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr, loop
from trilith.language.tiles import Ring, convert
from trilith.lowering.dspark.correction import Correction, Grid
from trilith.lowering.dspark.schedules import Schedule, for_markov
from trilith.lowering.host import Host, allocate, size
from trilith.lowering.rules import lowers


@lowers(dspark.MarkovLogits)
def markov_logits(op: dspark.MarkovLogits, host: Host) -> list[Value]:
    element = op.result.type.element_type
    vocabulary, rank = op.result.type.shape[1], op.token_embedding.type.shape[1]
    requests = size(op.base_logits, 0)
    result = allocate(op.result.type, [requests])
    grid = Grid(for_markov(host.target, element, rank, vocabulary), requests, vocabulary)

    def launch(schedule: Schedule, items: Expr) -> None:
        rows, columns = schedule.rows, schedule.columns
        with host.kernel("markov_logits", schedule.workgroup, items) as kernel:
            base, ids, embedding, projection, out = map(kernel.buffer, (*op.operands, result))
            share, base_ring = grid.share(kernel, schedule), Ring(schedule.depth, (rows, columns), element)
            previous = ids.box([share.row], [rows]).load((rows, 1))
            correction = Correction(
                schedule,
                projection,
                op.vocabulary_major,
                lambda start: embedding.gather(previous, start, schedule.chunk),
            )
            with loop(share.first_column, vocabulary, share.column_step) as column:
                base_ring.fill(base.box([share.row, column], [rows, columns]))
                logits = correction.add_to(base_ring.take().to(ir.F32Type.get()), column)
                out.box([share.row, column], [rows, columns]).store(convert(logits.to(element)))

    for schedule, items in grid.launches():
        launch(schedule, items)
    return [result]
