"""The short serial stage of a split scan: from each segment's summary to the state that the next one starts from."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product as pairs

from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, Variable, loop
from trilith.language.tiles import Multiplier, full, transpose
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate
from trilith.lowering.kda.carried import StateBox
from trilith.lowering.kda.chunks import Span
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.summaries import Summaries
from trilith.lowering.kda.units import peak, top_of_f16
from trilith.lowering.products import WARP_ROWS, warp_multiplier


def chain(
    host: Host,
    summaries: Summaries,
    initial_state: Value | None,
    v_first: bool,
    firsts: FirstDecays | None = None,
    source: Callable[[KernelScope, Span], Expr] | None = None,
) -> Value:
    """The state that each segment starts from, V first. A workgroup takes a few values through a whole sequence.

    A prefill gives the `source` of a sequence's initial state. It gets that state as it is, without `firsts`.
    """
    (_, _, heads, width), element = summaries.values.type.shape, summaries.values.type.element_type
    segments, key_width = summaries.segments, summaries.key_width
    starts = allocate(tensor_type([None, heads, width, key_width], f32()), [segments.count])
    # Two square tiles of M are in registers at a time, of which each warp has a few columns.
    side = 128 if element_info(element).native_mma and 64 < key_width <= 128 else 64
    workgroup, shape, tiles = Workgroup(side // WARP_ROWS), (WARP_ROWS, side), -(-width // WARP_ROWS)
    multiply = replace(warp_multiplier(host.target, element), column_warps=workgroup.warps)
    product = _product_in_units if element_info(element).lacks_range else _exact_product

    with host.kernel("kda_chain", workgroup, segments.chunks.sequences * (heads * tiles)) as kernel:
        kernel.reuse_arguments()
        whole, head = segments.chunks.sequence(kernel, kernel.item // (heads * tiles)), kernel.item // tiles % heads
        value, (first, last) = kernel.item % tiles * WARP_ROWS, segments.first_and_last(kernel, whole)

        def box(states: Value, v_first: bool, number: Expr, channel: int) -> StateBox:
            return StateBox(kernel.buffer(states), v_first, (number, head, value, channel), shape)

        def transition(number: Expr, channel: int, inner: int) -> Expr:
            place = number, head, channel, summaries.first_of_m + inner
            return transpose(kernel.buffer(summaries.buffer).box(place, [1, 1, side, side], {0: last}).load())

        ahead = Variable(transition(first, 0, 0))
        parts = {channel: Variable(full(shape, 0.0)) for channel in range(0, key_width, side)}
        slot = source(kernel, whole) if source else whole.sequence
        for channel, part in parts.items():
            if initial_state is not None:
                part.set(box(initial_state, v_first, slot, channel).load())
            given = part.snapshot()
            if firsts:
                part.set(firsts.applied(kernel, part, whole, head, channel))
            box(starts, True, first, channel).store(given if source else part)
        with loop(first, last, carry=[ahead, *parts.values()]) as number:
            before = {channel: part.snapshot() for channel, part in parts.items()}
            following = iter([*((number, *pair) for pair in pairs(parts, parts)), (number + 1, 0, 0)][1:])
            for channel, part in parts.items():
                part.set(box(summaries.buffer, False, number, channel).load())
                for left in before.values():
                    right = ahead.snapshot()
                    ahead.set(transition(*next(following)))
                    part.set(part + product(multiply, left, right, element))
                box(starts, True, number + 1, channel).store(part)
    return starts


def _product_in_units(multiply: Multiplier, left: Expr, right: Expr, element: ir.Type) -> Expr:
    """Each row of the state and each column of M goes to the top of f16's range."""
    rows, columns = top_of_f16(peak(left)), top_of_f16(peak(right, axis=0))
    return rows * (columns * _exact_product(multiply, rows.inverse * left, columns.inverse * right, element))


def _exact_product(multiply: Multiplier, left: Expr, right: Expr, element: ir.Type) -> Expr:
    """Rounding would add up along the chain, so each operand goes in as a rounded part and what that leaves."""
    if not element_info(element).native_mma:
        return multiply(left, right).wait()
    left_high, left_low = (copy.load() for copy in [shared(each) for each in _high_and_low(left, element)])
    right_high, right_low = _high_and_low(right, element)
    small = multiply(left_low, right_high).wait() + multiply(left_high, right_low).wait()
    return small + multiply(left_high, right_high).wait()


def _high_and_low(tile: Expr, element: ir.Type) -> tuple[Expr, Expr]:
    high = tile.to(element)
    return high, (tile - high.to(f32())).to(element)
