"""Block selection. A tile's rows are tokens, and a group's heads take turns, so their sum needs no lane traffic."""

from trilith.dialect import nsa
from trilith.dialect.arithmetic import Expr, Operand, Variable, exp2, fma, loop, maximum, minimum, where
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.tile.builder import Ring, as_index, full, iota
from trilith.lowering.host import Host, allocate, size
from trilith.lowering.nsa.branch import Heads, Rows, check_lengths
from trilith.lowering.nsa.schedules import for_ranking
from trilith.lowering.nsa.sequences import Queries
from trilith.lowering.nsa.softmax import LOG2_E
from trilith.lowering.nsa.top_blocks import FORCED, TopBlocks


def select_blocks(op: nsa.SelectBlocks, host: Host) -> list[Value]:
    check_lengths(op, Expr(op.key_length))
    heads = Heads.of(op)
    schedule = for_ranking(host.target, heads)
    tokens, width = schedule.rows, schedule.key_width
    queries = Queries(host, op, tokens, pooled=True)
    result = allocate(op.result.type, [size(op.q, 0), size(op.q, 1)])

    with host.kernel("nsa_ranking", schedule.workgroup, queries.count * heads.groups) as kernel:
        # The longest spans go first, so that the last to finish are short.
        span = queries.span(kernel, kernel.number(queries.count) - 1 - kernel.item // heads.groups)
        group = kernel.item % heads.groups
        positions = span.position + iota((tokens, 1), 0)
        top = TopBlocks(tokens, op.slots, where(positions < 0, -1, positions // op.block_size))

        if op.slots > FORCED:
            q, k, lse = (kernel.buffer(each, 2) for each in (op.q, op.k, op.lse))
            query_ring = Ring(schedule.depth, (tokens, width), heads.element)
            key_ring = Ring(min(schedule.depth, 2), (schedule.keys, width), heads.element)
            stop = maximum(span.last_position, 0) // op.block_size - 1
            with loop(1, stop, schedule.keys, carry=top.state) as block:
                key_ring.fill(k.box([span.keys + block, group, 0], [schedule.keys, 1, width]))
                keys, importance = key_ring.consume(), Variable(full((tokens, schedule.keys), 0.0))
                with loop(0, heads.group_size, carry=[importance]) as member:
                    rows = Rows(span.first, tokens, group * heads.group_size + member, 1, {})
                    query_ring.fill(rows.vectors(q, width))
                    shift = rows.scalars(lse).load()
                    scores = schedule.multiply(query_ring.consume(), keys.T).wait()
                    query_ring.release()
                    importance.set(importance + exp2(fma(scores, op.scale * LOG2_E, shift * -LOG2_E)))
                key_ring.release()
                top.add(importance, block)

        lists = Rows(span.first, tokens, group, 1, {0: span.stop})
        count: Operand = op.slots
        if op.block_counts is not None:
            count = minimum(as_index(lists.scalars(kernel.buffer(op.block_counts, 2)).load()), op.slots)
        lists.vectors(kernel.buffer(result, 2), next_power_of_two(op.slots)).store(top.ascending(count))
    return [result]
