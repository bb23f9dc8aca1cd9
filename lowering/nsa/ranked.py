"""The compressed branch and block selection in one kernel.

A block's importance needs each head's final lse, so the queries stay where they are and meet the keys a second time.
"""

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.language.arithmetic import LOG2_E, Expr, exp2, fma, loop, maximum
from trilith.language.tiles import fold
from trilith.lowering.host import Host
from trilith.lowering.nsa import key_ranges, schedules
from trilith.lowering.nsa.attention import Attention
from trilith.lowering.nsa.branch import Epilogue, Heads, Results, allocate_like, check_lengths
from trilith.lowering.nsa.top_blocks import TopBlocks, TopKPrefilter
from trilith.lowering.nsa.walks import KeyTile, Sweep
from trilith.lowering.rules import lowers


@lowers(nsa.RankedAttention)
def ranked_attention(op: nsa.RankedAttention, host: Host) -> list[Value]:
    check_lengths(op, Expr(op.key_length))
    schedule, slots = schedules.for_sweep(host.target, Heads.of(op)), op.indices.type.shape[3]
    walk, results, indices = Sweep(host, op, schedule, pooled=True), Results.of(op), allocate_like(op.indices, op.q)
    with host.kernel("nsa_ranked", schedule.workgroup, walk.items) as kernel:
        place = walk.enter(kernel)
        span, rows = place.span, place.rows
        epilogue, attention = Epilogue(kernel, op, results, rows), Attention(kernel, op, schedule, place)
        softmax = attention.softmax()
        attention.sweep(softmax, key_ranges.entries(op))
        epilogue.finish(softmax, schedule.prefetch_addend)

        shift, top = softmax.lse() * -LOG2_E, TopBlocks(span, rows.tokens, slots, op.block_size)
        if slots > nsa.FORCED_BLOCKS:
            stop = maximum(span.last_position, 0) // op.block_size - 1
            prefilter = TopKPrefilter(top, (rows.tokens, schedule.keys), rows.heads)
            with loop(1, stop, schedule.keys, carry=prefilter.state) as block:
                scores = attention.products(KeyTile(place, block, schedule.keys, None, lambda *_: None))
                prefilter.add(fold(exp2(fma(scores, op.scale * LOG2_E, shift)), rows.heads), block)
            prefilter.drain()
        attention.query.release()
        top.store(kernel, place.group, op.block_counts, indices)
    return [*results, indices]
