"""Attention over listed blocks. One workgroup serves one token, and the heads that share its list."""

from trilith.dialect import nsa
from trilith.dialect.arithmetic import Expr, Operand, clamp, loop, minimum, when, where
from trilith.dialect.definition import Value
from trilith.dialect.tile.builder import Ring, Shared, as_index, convert, iota
from trilith.lowering.host import Host, size
from trilith.lowering.nsa.branch import Epilogue, Heads, Rows, allocate_results, check_lengths
from trilith.lowering.nsa.schedules import for_selection
from trilith.lowering.nsa.sequences import Queries
from trilith.lowering.nsa.softmax import HIDDEN, OnlineSoftmax


def selected_attention(op: nsa.SelectedAttention, host: Host) -> tuple[Value, Value]:
    check_lengths(op, size(op.k, 1))
    heads = Heads.of(op)
    schedule = for_selection(host.target, heads, op.block_size)
    head_tiles, parts = -(-heads.group_size // schedule.rows), -(-op.block_size // schedule.keys)
    queries, results = Queries(host, op, tokens=1), allocate_results(op)

    with host.kernel("nsa_selected", schedule.workgroup, queries.count * (heads.groups * head_tiles)) as kernel:
        q, k, v, lists = (kernel.buffer(each, 2) for each in (op.q, op.k, op.v, op.block_indices))
        key_ring = Ring(schedule.depth, (schedule.keys, schedule.key_width), heads.element)
        value_ring = Ring(schedule.depth, (schedule.keys, schedule.value_width), heads.element)

        # Groups change slowest, so that the keys and values in use at one time fit the L2 cache.
        number, tokens = kernel.item // head_tiles, kernel.number(queries.count)
        group, span = number // tokens, queries.span(kernel, number % tokens)
        first_head = group * heads.group_size + kernel.item % head_tiles * schedule.rows
        ragged: dict[int, Operand] = {1: (group + 1) * heads.group_size} if heads.group_size % schedule.rows else {}
        rows = Rows(span.first, 1, first_head, schedule.rows, ragged)
        epilogue = Epilogue(kernel, op, results, rows)
        query: Expr | Shared
        if schedule.query_slots:
            query = Shared.allocate((schedule.rows, schedule.key_width), heads.element)
            query.store(rows.vectors(q, schedule.key_width))
        else:
            query = convert(rows.vectors(q, schedule.key_width).load())

        slots: Operand = op.slots
        if op.block_counts is not None:
            slots = clamp(as_index(kernel.buffer(op.block_counts, 2).read(span.first, group)), 0, op.slots)
        position = span.last_position
        softmax = OnlineSoftmax(schedule.rows, schedule.value_width, op.scale)
        with loop(0, slots * parts, carry=softmax.state) as step:
            block = as_index(lists.read(span.first, group, step // parts))
            listed = (position >= 0) & (block >= 0) & (block <= position // op.block_size)
            key = block * op.block_size + step % parts * schedule.keys
            visible = where(listed, minimum((block + 1) * op.block_size, position + 1) - key, 0)
            origins, limits = [span.keys + key, group, 0], {0: span.keys + key + visible}
            key_ring.fill(k.box(origins, [schedule.keys, 1, schedule.key_width], limits))
            value_ring.fill(v.box(origins, [schedule.keys, 1, schedule.value_width], limits))

            scores = softmax.scores(schedule.multiply(query, key_ring.consume().T).wait())
            key_ring.release()
            with when(visible < schedule.keys, carry=[scores]):
                scores.set(where(iota((schedule.rows, schedule.keys), 1) < visible, scores, HIDDEN))
            weights = softmax.weights(scores, heads.element)
            softmax.weighted.set(schedule.multiply(weights, value_ring.consume(), softmax.weighted).wait())
            value_ring.release()
        epilogue.finish(softmax)
    return (*results, results[0])
