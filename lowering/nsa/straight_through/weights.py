"""The gradient of a block's weight: that of its scores, summed over its tokens and the group's heads."""

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import LOG2_E, Expr, Operand, Variable, exp2, fma, loop, when, where
from trilith.language.tiles import Buffer, Shared, as_index, full, iota, reduce
from trilith.lowering.host import Host, Workgroup, size
from trilith.lowering.nsa.branch import Heads, Rows, allocate_like, check_lengths
from trilith.lowering.nsa.repeats import drop_repeats
from trilith.lowering.nsa.sequences import Queries
from trilith.lowering.products import WARP_ROWS, least_extent, padded, warp_multiplier
from trilith.lowering.rules import lowers


def is_free(block: Expr, position: Expr, block_size: int) -> Expr:
    return (position >= 0) & (block > 0) & (block < position // block_size - 1)


def staged(rows: Rows, buffer: Buffer, width: int) -> Shared:
    shared = Shared.allocate((rows.tokens * rows.heads, width), buffer.element)
    shared.store(rows.vectors(buffer, width))
    return shared


@lowers(nsa.BlockWeightsBackward)
def block_weights_backward(op: nsa.BlockWeightsBackward, host: Host) -> list[Value]:
    """One warp serves one token and group. Free blocks lie wholly in the past, so there is no causal mask."""
    check_lengths(op, size(op.k, 1))
    drop_repeats(op, host)
    heads, slots, f32 = Heads.of(op), op.block_indices.type.shape[3], ir.F32Type.get()
    multiply, keys = warp_multiplier(host.target, heads.element), least_extent(host.target)
    key_width, value_width = (padded(each.type.shape[3], host.target) for each in (op.k, op.v))
    queries, d_weights = Queries(host, op, tokens=1), allocate_like(op.d_weights, op.q)

    with host.kernel("nsa_block_weights", Workgroup(warps=1), queries.count * heads.groups) as kernel:
        q, k, v, d_outputs, lists = (
            kernel.buffer(each, 2) for each in (op.q, op.k, op.v, op.d_output, op.block_indices)
        )
        tokens = kernel.number(queries.count)
        group, span = kernel.item // tokens, queries.span(kernel, kernel.item % tokens)
        totals, last_head = Variable(full((1, next_power_of_two(slots)), 0.0)), (group + 1) * heads.group_size
        with loop(group * heads.group_size, last_head, WARP_ROWS, carry=[totals]) as head:
            rows = Rows(span.first, 1, head, WARP_ROWS, {1: last_head})
            query = staged(rows, q, key_width)
            d_output = staged(rows, d_outputs, value_width)
            attention = rows.vectors(kernel.buffer(op.attention, 2), value_width).load()
            delta = reduce(d_output.load().to(f32) * attention.to(f32), "sum")
            shift = rows.column(kernel.buffer(op.lse, 2)) * -LOG2_E
            gate: Operand = 1.0 if op.gate is None else rows.column(kernel.buffer(op.gate, 2)).to(f32)

            with loop(0, slots, carry=[totals]) as slot:
                block = as_index(lists.read(span.first, group, slot))
                with when(is_free(block, span.last_position, op.block_size), carry=[totals]):
                    first, sums = span.keys + block * op.block_size, Variable(full((WARP_ROWS, keys), 0.0))
                    with loop(0, op.block_size, keys, carry=[sums]) as key:
                        block_rows = Rows(first + key, keys, group, 1, {0: first + op.block_size})
                        own = staged(block_rows, k, key_width)
                        probabilities = exp2(fma(multiply(query, own.T).wait(), op.scale * LOG2_E, shift))
                        own = staged(block_rows, v, value_width)
                        d_scores = probabilities * (multiply(d_output, own.T).wait() - delta)
                        sums.set(sums + where(iota((WARP_ROWS, keys), 1) < op.block_size - key, d_scores, 0.0))
                    total = reduce(reduce(sums, "sum") * gate, "sum", axis=0)
                    totals.set(totals + where(iota((1, totals.shape[1]), 1) == slot, total, 0.0))
        kernel.buffer(d_weights, 2).box([span.first, group, 0], [1, *totals.shape], {0: span.stop}).store(totals)
    return [d_weights]
