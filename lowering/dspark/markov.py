"""One Markov correction, with its logits written out."""

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr, Variable, fma, loop
from trilith.language.tiles import Ring, as_index, convert
from trilith.lowering.dspark.correction import Correction, Grid
from trilith.lowering.dspark.schedules import Schedule, for_markov
from trilith.lowering.host import Host, Workgroup, allocate, size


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


def scalar_markov_logits(op: dspark.ScalarMarkovLogits, host: Host) -> list[Value]:
    """A thread for each logit, so that every request reads the whole projection."""
    requests, workgroup, f32 = size(op.base_logits, 0), Workgroup(8), ir.F32Type.get()
    result, columns = allocate(op.result.type, [requests]), workgroup.warps * host.target.lanes
    parts = -(-op.result.type.shape[1] // columns)
    with host.kernel("scalar_markov_logits", workgroup, requests * parts) as kernel:
        base, ids, embedding, projection, out = map(kernel.buffer, (*op.operands, result))
        request, column = kernel.item // parts, kernel.item % parts * columns
        previous = as_index(ids.read(request))
        logits = Variable(base.box([request, column], [1, columns]).load().to(f32))
        with loop(0, embedding.size(1), carry=[logits]) as term:
            place = ([column, term], [columns, 1]) if op.vocabulary_major else ([term, column], [1, columns])
            logits.set(
                fma(projection.box(*place).load((1, columns)).to(f32), embedding.read(previous, term).to(f32), logits)
            )
        out.box([request, column], [1, columns]).store(logits.to(out.element))
    return [result]
