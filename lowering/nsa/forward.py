"""The forward kernels of the three branches, and of the window joined with the forced blocks."""

from functools import partial

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.language.arithmetic import Expr
from trilith.language.tiles import convert, rematerialize
from trilith.lowering.host import Host, size
from trilith.lowering.nsa import key_ranges, schedules
from trilith.lowering.nsa.attention import Attention
from trilith.lowering.nsa.branch import Epilogue, Heads, Results, allocate_like, check_lengths, store_sum
from trilith.lowering.nsa.keys_outermost.division import Division
from trilith.lowering.nsa.keys_outermost.forward import attend_by_keys
from trilith.lowering.nsa.repeats import drop_repeats
from trilith.lowering.nsa.walks import Sweep
from trilith.lowering.rules import lowers


@lowers(nsa.WindowAttention)
def window_attention(op: nsa.WindowAttention, host: Host) -> Results:
    check_lengths(op, size(op.k, 1))
    return _along("nsa_window", op, host, key_ranges.window(op.window), pooled=False)


@lowers(nsa.CompressedAttention)
def compressed_attention(op: nsa.CompressedAttention, host: Host) -> Results:
    check_lengths(op, Expr(op.key_length))
    return _along("nsa_compressed", op, host, key_ranges.entries(op), pooled=True)


def _along(name: str, op: nsa.Branch, host: Host, key_range: key_ranges.KeyRange, pooled: bool) -> Results:
    schedule = schedules.for_sweep(host.target, Heads.of(op))
    walk, results = Sweep(host, op, schedule, pooled), Results.of(op)
    with host.kernel(name, schedule.workgroup, walk.items) as kernel:
        place = walk.enter(kernel)
        epilogue, attention = Epilogue(kernel, op, results, place.rows), Attention(kernel, op, schedule, place)
        softmax = attention.softmax()
        attention.sweep(softmax, key_range, slack=place.rows.tokens - 1)
        attention.query.release()
        epilogue.finish(softmax, schedule.prefetch_addend)
    return results


@lowers(nsa.LocalAttention)
def local_attention(op: nsa.LocalAttention, host: Host) -> list[Value]:
    check_lengths(op, size(op.k, 1))
    schedule = schedules.for_sweep(host.target, Heads.of(op), sums=2)
    walk, results = Sweep(host, op, schedule), Results.of(op)
    forced_output, forced_lse = allocate_like(op.forced, op.q), allocate_like(op.forced_lse, op.q)
    near, first_block, far = key_ranges.local_parts(op.window, op.block_size)
    with host.kernel("nsa_local", schedule.workgroup, walk.items) as kernel:
        place = walk.enter(kernel)
        epilogue, attention = Epilogue(kernel, op, results, place.rows), Attention(kernel, op, schedule, place)
        window = attention.softmax()
        attention.pass_over(window, near)

        forced = window.fork()
        attention.sparing_registers().pass_over(forced, first_block)
        store_sum(place.rows, kernel.buffer(forced_output, 2), forced.weighted, forced.normaliser(), None, None)
        place.rows.scalars(kernel.buffer(forced_lse, 2)).store(forced.lse())

        attention.sweep(window, far)
        attention.query.release()
        epilogue.finish(window, schedule.prefetch_addend)
    return [*results, forced_output, forced_lse]


@lowers(nsa.SelectedAttention)
def selected_attention(op: nsa.SelectedAttention, host: Host) -> Results:
    check_lengths(op, size(op.k, 1))
    schedule = schedules.for_selection(host.target, Heads.of(op), op.block_size, op.slots)
    # A union has no repeats, nor has a list from select_blocks.
    if op.forced is None and (schedule.keys_outermost or not schedule.merges_lists):
        drop_repeats(op, host)
    division, results = Division(host, op, schedule, skips_forced=op.forced is not None), Results.of(op)
    if walk := division.walk:
        with division.by_queries("nsa_selected", walk) as (kernel, place):
            epilogue, attention = Epilogue(kernel, op, results, place.rows), Attention(kernel, op, schedule, place)
            softmax = attention.softmax()
            if op.forced is not None:
                forced = convert(place.rows.vectors(kernel.buffer(op.forced, 2), schedule.value_width).load())
                softmax.resume(forced, place.rows.column(kernel.buffer(op.forced_lse, 2)))
            walk.visit(kernel, place, partial(attention.step, softmax), softmax.state)
            attention.query.release()
            if schedule.stores_afresh:
                rematerialize()
            epilogue.finish(softmax)
    if schedule.keys_outermost:
        attend_by_keys(op, host, schedule.partials, division, results)
    return results
