"""The Markov correction. A workgroup gathers its requests' embeddings once, and streams the projection past them."""

from trilith.dialect import dspark
from trilith.dialect.arithmetic import Expr, Operand, Variable, ceil_div, clamp, loop, maximum
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.tile.builder import Ring, Shared, convert
from trilith.lowering.dspark.schedules import for_markov
from trilith.lowering.host import Host, allocate, multiprocessors, size


def markov_logits(op: dspark.MarkovLogits, host: Host) -> list[Value]:
    element = op.result.type.element_type
    vocabulary, rank = op.result.type.shape[1], op.token_embedding.type.shape[1]
    schedule = for_markov(host.target, element, rank, vocabulary)
    rows, columns, chunk = schedule.rows, schedule.columns, schedule.chunk
    requests = size(op.base_logits, 0)
    result, row_tiles = allocate(op.result.type, [requests]), ceil_div(requests, rows)
    streams = clamp(
        multiprocessors() * schedule.workgroup.resident // maximum(row_tiles, 1), 1, -(-vocabulary // columns)
    )

    with host.kernel("markov_logits", schedule.workgroup, row_tiles * streams) as kernel:
        base, ids, embedding, projection, out = map(kernel.buffer, (*op.operands, result))
        stream_count = kernel.number(streams)
        row, stream = kernel.item // stream_count * rows, kernel.item % stream_count
        base_ring = Ring(schedule.depth, (rows, columns), element)
        projection_ring = Ring(schedule.depth, (columns, chunk) if op.vocabulary_major else (chunk, columns), element)

        def embeddings(start: Operand) -> Expr:
            return embedding.gather(ids.box([row], [rows]).load((rows, 1)), start, chunk)

        def add_product(total: Expr, left: Expr | Shared, start: Operand, column: Expr) -> Expr:
            if op.vocabulary_major:
                projection_ring.fill(projection.box([column, start], [columns, chunk]))
            else:
                projection_ring.fill(projection.box([start, column], [chunk, columns]))
            right = projection_ring.consume()
            total = schedule.multiply(left, right.T if op.vocabulary_major else right, total).wait()
            projection_ring.release()
            return total

        resident: Expr | Shared | None = None
        if rank <= chunk and schedule.embeddings_in_shared:
            resident = Shared.allocate((rows, chunk), element)
            resident.store(embeddings(0))
        elif rank <= chunk:
            resident = convert(embeddings(0))
        with loop(stream * columns, vocabulary, stream_count * columns) as column:
            base_ring.fill(base.box([row, column], [rows, columns]))
            logits = Variable(base_ring.take().to(ir.F32Type.get()))
            if resident is not None:
                logits.set(add_product(logits, resident, 0, column))
            else:
                embedding_ring = Ring(min(schedule.depth, 2), (rows, chunk), element)
                with loop(0, rank, chunk, carry=[logits]) as start:
                    with embedding_ring.produce() as slot:
                        slot.store(embeddings(start))
                    logits.set(add_product(logits, embedding_ring.consume(), start, column))
                    embedding_ring.release()
            out.box([row, column], [rows, columns]).store(convert(logits.to(element)))
    return [result]
