"""Attention over one stretch of keys that moves with the query: the window and the compressed branch.

A tile's rows are a few tokens times the heads that share their keys, so that its tokens see nearly the same stretch.
"""

from collections.abc import Callable
from math import gcd

from trilith.dialect import nsa
from trilith.dialect.arithmetic import Expr, lift, loop, maximum, when, where
from trilith.dialect.definition import Value
from trilith.dialect.tile.builder import Ring, iota
from trilith.lowering.host import Host, size
from trilith.lowering.nsa.branch import Epilogue, Heads, Rows, allocate_results, check_lengths
from trilith.lowering.nsa.schedules import for_sweep
from trilith.lowering.nsa.sequences import Queries
from trilith.lowering.nsa.softmax import HIDDEN, OnlineSoftmax

Edge = Callable[[Expr], Expr]  # from a position to a key's number; it never falls


def window_attention(op: nsa.WindowAttention, host: Host) -> tuple[Value, Value]:
    check_lengths(op, size(op.k, 1))
    reach = min(op.window, 2**30) - 1
    return _sweep("nsa_window", op, host, lambda position: position - reach, lambda position: position + 1)


def compressed_attention(op: nsa.CompressedAttention, host: Host) -> tuple[Value, Value]:
    check_lengths(op, Expr(op.key_length))
    return _sweep("nsa_compressed", op, host, None, lambda position: maximum(position + 1, 0) // op.block_size)


def _sweep(name: str, op: nsa.Branch, host: Host, first_key: Edge | None, stop_key: Edge) -> tuple[Value, Value]:
    heads = Heads.of(op)
    schedule = for_sweep(host.target, heads)
    tile_heads = gcd(heads.group_size, schedule.rows)
    tokens, head_tiles = schedule.rows // tile_heads, heads.queries // tile_heads
    queries = Queries(host, op, tokens, pooled=isinstance(op, nsa.CompressedAttention))
    results = allocate_results(op)

    with host.kernel(name, schedule.workgroup, queries.count * head_tiles) as kernel:
        q, k, v = (kernel.buffer(each, 2) for each in (op.q, op.k, op.v))
        query_ring = Ring(max(schedule.query_slots, 1), (schedule.rows, schedule.key_width), heads.element)
        key_ring = Ring(schedule.depth, (schedule.keys, schedule.key_width), heads.element)
        value_ring = Ring(schedule.depth, (schedule.keys, schedule.value_width), heads.element)

        span = queries.span(kernel, kernel.item // head_tiles)
        rows = Rows(span.first, tokens, kernel.item % head_tiles * tile_heads, tile_heads, {0: span.stop})
        group = rows.head // heads.group_size
        epilogue = Epilogue(kernel, op, results, rows)
        query_ring.fill(rows.vectors(q, schedule.key_width))
        query = query_ring.consume() if schedule.query_slots else query_ring.take()

        positions = span.position + iota((schedule.rows, 1), 0) // tile_heads
        columns = iota((schedule.rows, schedule.keys), 1)
        start = lift(0) if first_key is None else maximum(first_key(span.position), 0)
        stop = stop_key(span.last_position)
        softmax = OnlineSoftmax(schedule.rows, schedule.value_width, op.scale)
        with loop(start, stop, schedule.keys, carry=softmax.state) as key:
            origins, limits = [span.keys + key, group, 0], {0: span.keys + stop}
            key_ring.fill(k.box(origins, [schedule.keys, 1, schedule.key_width], limits))
            value_ring.fill(v.box(origins, [schedule.keys, 1, schedule.value_width], limits))

            scores = softmax.scores(schedule.multiply(query, key_ring.consume().T).wait())
            key_ring.release()
            with when(key + schedule.keys > stop_key(span.position), carry=[scores]):
                scores.set(where(columns < stop_key(positions) - key, scores, HIDDEN))
            if first_key is not None:
                with when(key < first_key(span.last_position), carry=[scores]):
                    scores.set(where(columns >= first_key(positions) - key, scores, HIDDEN))
            weights = softmax.weights(scores, heads.element)
            softmax.weighted.set(schedule.multiply(weights, value_ring.consume(), softmax.weighted).wait())
            value_ring.release()
        if schedule.query_slots:
            query_ring.release()
        epilogue.finish(softmax, schedule.prefetch_addend)
    return (*results, results[0])
