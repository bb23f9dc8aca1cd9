"""How a scan is split exactly into segments.

A segment takes the transposed state from S to S M + Z. Z is where it leads from zero, and M where it leads from the
identity when all values are zero, so one scan of the wider state [0; I] gives both. All segments are scanned at once,
and a short chain of products then gives the state that each starts from.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, Variable, loop
from trilith.language.tiles import Multiplier, full, rematerialize, schedule_barrier
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate
from trilith.lowering.kda.attempts import Attempt
from trilith.lowering.kda.carried import StateBox, StateSlices
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.schedules import ScanSchedule
from trilith.lowering.kda.segments import Segments
from trilith.lowering.kda.units import peak, top_of_f16
from trilith.lowering.products import WARP_ROWS, warp_multiplier

_CHAIN_CHANNELS = 64
_CHAIN_SHAPE = WARP_ROWS, _CHAIN_CHANNELS


class Summaries:
    """Z and then M, for each segment of `values` that has another after it. Past their width, values read as zeros."""

    def __init__(self, schedule: ScanSchedule, values: Value, cu_seqlens: Value | None, key_width: int) -> None:
        self._values, self._key_width, (_, _, heads, width) = values, key_width, values.type.shape
        self._chunks, self.segments = Chunks(values, cu_seqlens), Segments(values, cu_seqlens)
        self.attempt = Attempt(in_units=element_info(values.type).lacks_range)  # M is often tiny, and still matters.
        self.first_of_m = -(-width // schedule.values) * schedule.values
        self.slices = StateSlices(schedule, self.segments, heads, self.first_of_m + key_width)
        self.buffer = allocate(tensor_type([None, heads, self.slices.rows, key_width], f32()), [self.segments.count])

    def chain(
        self,
        host: Host,
        initial_state: Value | None,
        v_first: bool,
        firsts: FirstDecays | None = None,
        source: Callable[[KernelScope, Span], Expr] | None = None,
    ) -> Value:
        """The state that each segment starts from, V first.

        A prefill gives the `source` of a sequence's initial state. It gets that state as it is, without `firsts`.
        """
        (_, _, heads, width), element = self._values.type.shape, self._values.type.element_type
        starts = allocate(tensor_type([None, heads, width, self._key_width], f32()), [self.segments.count])
        product = _product_in_units if element_info(element).lacks_range else _exact_product
        multiply, shape = replace(warp_multiplier(host.target, element), column_warps=4), _CHAIN_SHAPE
        tiles = -(-width // WARP_ROWS)

        with host.kernel("kda_chain", Workgroup(4), self._chunks.sequences * (heads * tiles)) as kernel:
            whole, head = self._chunks.sequence(kernel, kernel.item // (heads * tiles)), kernel.item // tiles % heads
            value, buffer = kernel.item % tiles * WARP_ROWS, cache(kernel.buffer)
            number, rows = Variable(self.segments.first_number(kernel, whole.sequence)), self.segments.rows(kernel)

            def box(states: Value, v_first: bool, number: Expr, channel: int) -> StateBox:
                return StateBox(buffer(states), v_first, (number, head, value, channel), shape)

            parts = {channel: Variable(full(shape, 0.0)) for channel in range(0, self._key_width, _CHAIN_CHANNELS)}
            slot = source(kernel, whole) if source else whole.sequence
            for channel, part in parts.items():
                if initial_state is not None:
                    part.set(box(initial_state, v_first, slot, channel).load())
                given = part.snapshot()
                if firsts:
                    part.set(firsts.applied(kernel, part, whole, head, channel))
                box(starts, True, number, channel).store(given if source else part)
            with loop(whole.first + rows, whole.stop, rows, carry=[number, *parts.values()]):
                before = {channel: part.snapshot() for channel, part in parts.items()}
                for channel, part in parts.items():
                    part.set(box(self.buffer, True, number, channel).load())
                    for inner, left in before.items():
                        place = [number, head, self.first_of_m + inner, channel]
                        right = buffer(self.buffer).box(place, [1, 1, _CHAIN_CHANNELS, _CHAIN_CHANNELS]).load()
                        part.set(product(multiply, left, right, part, element))
                    box(starts, True, number + 1, channel).store(part)
                number.set(number + 1)
        return starts


def _product_in_units(multiply: Multiplier, left: Expr, right: Expr, total: Expr, element: ir.Type) -> Expr:
    """Each row of the state and each column of M goes to the top of f16's range."""
    rows, columns = top_of_f16(peak(left)), top_of_f16(peak(right, axis=0))
    product = _exact_product(multiply, rows.inverse * left, columns.inverse * right, full(_CHAIN_SHAPE, 0.0), element)
    return total + rows * (columns * product)


def _exact_product(multiply: Multiplier, left: Expr, right: Expr, total: Expr, element: ir.Type) -> Expr:
    """Rounding would add up along the chain, so each operand goes in as a rounded part and what that leaves."""
    if not element_info(element).native_mma:
        schedule_barrier(total := multiply(left, right, total).wait())
        rematerialize()  # Otherwise the tiles of later products would wait in registers.
        return total
    (left_high, left_low), (right_high, right_low) = (
        (each.to(element), (each - each.to(element).to(f32())).to(element)) for each in (left, right)
    )
    for pair in ((left_low, right_high), (left_high, right_low), (left_high, right_high)):
        total = multiply(*pair, total).wait()
    return total
