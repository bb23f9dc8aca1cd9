"""From the gradient of the blocks' weights to the compressed scores, and on to the queries and the entries.

The gradient of an entry's score is its probability times its *pull*: the gradients of the listed free blocks, each
counted by the strides that it shares with the entry, over the group's size.
"""

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info
from trilith.language.arithmetic import LOG2_E, Expr, Variable, exp2, fma, loop, maximum, minimum, where
from trilith.language.tiles import Shared, as_index, convert, full, iota, reduce, unsigned
from trilith.lowering.host import Host, Workgroup
from trilith.lowering.nsa.branch import Heads, Rows, allocate_like, check_lengths
from trilith.lowering.nsa.repeats import drop_repeats
from trilith.lowering.nsa.sequences import Keys, Queries
from trilith.lowering.nsa.straight_through.weights import is_free, staged
from trilith.lowering.products import WARP_ROWS, least_extent, padded, warp_multiplier
from trilith.lowering.rules import lowers


@lowers(nsa.ImportanceBackward)
def importance_backward(op: nsa.ImportanceBackward, host: Host) -> list[Value]:
    check_lengths(op, Expr(op.key_length))
    drop_repeats(op, host)
    dq, d_lse = _query_gradients(op, host)
    return [dq, _entry_gradients(op, host), d_lse]


def _share(op: nsa.ImportanceBackward, offset: Expr) -> Expr:
    """How much a block's gradient pulls on the entry that starts `offset` strides after it does."""
    strides = minimum(offset + op.entry_length // op.stride, op.block_size // op.stride) - maximum(offset, 0)
    return maximum(strides, 0).to(ir.F32Type.get()) * (1 / Heads.of(op).group_size)


def _score_gradients(op: nsa.ImportanceBackward, scores: Expr, lse: Expr, pull: Expr) -> Expr:
    """An entry with no pull may be one that the query cannot see, whose exponential has no bound."""
    return where(pull != 0.0, exp2(fma(scores, op.scale * LOG2_E, lse * -LOG2_E)) * pull, 0.0)


def _query_gradients(op: nsa.ImportanceBackward, host: Host) -> tuple[Value, Value]:
    """One warp serves some heads of one token, and gathers the few entries that overlap their blocks."""
    heads, slots, ratio = Heads.of(op), op.block_indices.type.shape[3], op.block_size // op.stride
    multiply, columns = warp_multiplier(host.target, heads.element), least_extent(host.target)
    width, head_tiles = padded(heads.key_width, host.target), -(-heads.group_size // WARP_ROWS)
    queries, dq, d_lse = (
        Queries(host, op, tokens=1, pooled=True),
        allocate_like(op.dq, op.q),
        allocate_like(op.d_lse, op.q),
    )

    with host.kernel("nsa_importance_dq", Workgroup(warps=1), queries.count * (heads.groups * head_tiles)) as kernel:
        number = kernel.item // head_tiles
        span, group = queries.span(kernel, number // heads.groups), number % heads.groups
        head = group * heads.group_size + kernel.item % head_tiles * WARP_ROWS
        rows = Rows(span.first, 1, head, WARP_ROWS, {1: (group + 1) * heads.group_size})
        query = staged(rows, kernel.buffer(op.q, 2), width)
        lse = rows.column(kernel.buffer(op.lse, 2))
        total, d_total = Variable(full((WARP_ROWS, width), 0.0)), Variable(full((WARP_ROWS, 1), 0.0))

        with loop(0, slots, columns, carry=[total, d_total]) as slot:
            lists, d_weights = (
                kernel.buffer(each, 2).box([span.first, group, slot], [1, 1, columns])
                for each in (op.block_indices, op.d_weights)
            )
            pulls = where(is_free(as_index(lists.load()), span.last_position, op.block_size), d_weights.load(), 0.0)
            blocks = as_index(lists.load((columns, 1)))
            free = is_free(blocks, span.last_position, op.block_size)
            with loop(1 - op.entry_length // op.stride, ratio, carry=[total, d_total]) as offset:
                places = where(free, (span.keys + blocks * ratio + offset) * heads.groups + group, -1)
                entries = Shared.allocate((columns, width), heads.element)
                entries.store(kernel.buffer(op.k, 3).gather(places, 0, width))
                d_scores = _score_gradients(op, multiply(query, entries.T).wait(), lse, pulls * _share(op, offset))
                total.set(multiply(d_scores.to(heads.element), entries, total).wait())
                d_total.set(d_total - reduce(d_scores, "sum"))
        rows.vectors(kernel.buffer(dq, 2), width).store(convert((total * op.scale).to(heads.element)))
        rows.scalars(kernel.buffer(d_lse, 2)).store(d_total)
    return dq, d_lse


def _entry_gradients(op: nsa.ImportanceBackward, host: Host) -> Value:
    """A tile of entries meets every later token, one head at a time, so that the heads share the pulls."""
    heads, slots, ratio = Heads.of(op), op.block_indices.type.shape[3], op.block_size // op.stride
    multiply, width = warp_multiplier(host.target, heads.element), padded(heads.key_width, host.target)
    warps, tokens = (4, 32) if element_info(heads.element).native_mma else (1, least_extent(host.target))
    shape = count, _ = warps * WARP_ROWS, tokens
    keys, dk = Keys(host, op, count, pooled=True), allocate_like(op.dk, op.k)

    with host.kernel("nsa_importance_dk", Workgroup(warps), keys.count * heads.groups) as kernel:
        span, group = keys.span(kernel, kernel.item // heads.groups), kernel.item % heads.groups
        own = Rows(span.first, count, group, 1, {0: span.stop})
        entries = staged(own, kernel.buffer(op.k, 2), width)
        first = maximum(span.origin + (span.number // ratio + 2) * op.block_size, span.first_query)
        total = Variable(full((count, width), 0.0))

        with loop(first, span.stop_query, tokens, carry=[total]) as token:
            pulls, positions = Variable(full(shape, 0.0)), token - span.origin + iota((1, tokens), 1)
            with loop(0, slots, carry=[pulls]) as slot:
                lists, d_weights = (
                    kernel.buffer(each, 2)
                    .box([unsigned(token), group, slot], [tokens, 1, 1], {0: span.stop_query})
                    .load((1, tokens))
                    for each in (op.block_indices, op.d_weights)
                )
                blocks = as_index(lists)
                share = _share(op, span.number + iota(shape, 0) - blocks * ratio)
                pulls.set(fma(share, where(is_free(blocks, positions, op.block_size), d_weights, 0.0), pulls))
            with loop(group * heads.group_size, (group + 1) * heads.group_size, carry=[total]) as head:
                rows = Rows(token, tokens, head, 1, {0: span.stop_query})
                query = staged(rows, kernel.buffer(op.q, 2), width)
                lse = rows.scalars(kernel.buffer(op.lse, 2)).load((1, tokens))
                d_scores = _score_gradients(op, multiply(entries, query.T).wait(), lse, pulls)
                total.set(multiply(d_scores.to(heads.element), query, total).wait())
        own.vectors(kernel.buffer(dk, 2), width).store(convert((total * op.scale).to(heads.element)))
    return dk
