"""The compressed branch and block selection in one kernel.

A block's importance needs each head's final lse, so the queries stay where they are and meet the keys a second time.
"""

from trilith.dialect import nsa
from trilith.dialect.arithmetic import Expr, Operand, exp2, fma, loop, maximum, minimum, where
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.tile.builder import as_index, fold, iota
from trilith.lowering.host import Host
from trilith.lowering.nsa import schedules, stretches
from trilith.lowering.nsa.attention import Attention
from trilith.lowering.nsa.branch import Epilogue, Heads, Results, Rows, allocate_like, check_lengths
from trilith.lowering.nsa.softmax import LOG2_E
from trilith.lowering.nsa.top_blocks import TopBlocks
from trilith.lowering.nsa.walks import KeyTile, Sweep


def ranked_attention(op: nsa.RankedAttention, host: Host) -> list[Value]:
    check_lengths(op, Expr(op.key_length))
    schedule, slots = schedules.for_ranked(host.target, Heads.of(op)), op.indices.type.shape[3]
    walk, results, indices = Sweep(host, op, schedule, pooled=True), Results.of(op), allocate_like(op.indices, op.q)
    with host.kernel("nsa_ranked", schedule.workgroup, walk.items) as kernel:
        place = walk.enter(kernel)
        span, rows = place.span, place.rows
        epilogue, attention = Epilogue(kernel, op, results, rows), Attention(kernel, op, schedule, place)
        softmax = attention.softmax()
        attention.sweep(softmax, stretches.entries(op))
        epilogue.finish(softmax, schedule.prefetch_addend)

        shift, positions = softmax.lse() * -LOG2_E, span.position + iota((rows.tokens, 1), 0)
        top = TopBlocks(rows.tokens, slots, where(positions < 0, -1, positions // op.block_size))
        if slots > nsa.FORCED_BLOCKS:
            stop = maximum(span.last_position, 0) // op.block_size - 1
            with loop(1, stop, schedule.keys, carry=top.state) as block:
                scores = attention.start_scores(KeyTile(place, block, schedule.keys, None, lambda *_: None)).wait()
                attention.keys.release()
                top.add(fold(exp2(fma(scores, op.scale * LOG2_E, shift)), rows.heads), block)
        attention.query.release()

        lists = Rows(span.first, rows.tokens, place.group, 1, {0: span.stop})
        count: Operand = slots
        if op.block_counts is not None:
            count = minimum(as_index(lists.column(kernel.buffer(op.block_counts, 2))), slots)
        lists.vectors(kernel.buffer(indices, 2), next_power_of_two(slots)).store(top.ascending(count))
    return [*results, indices]
