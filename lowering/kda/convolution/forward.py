"""The convolution of whole sequences, and their final states, which may go to the slots of a pool."""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import users
from trilith.language.arithmetic import Variable, where
from trilith.lowering.donation import take_over
from trilith.lowering.host import Host, allocate, size
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.convolution.inputs import Strip
from trilith.lowering.kda.convolution.schedules import for_forward, for_states
from trilith.lowering.kda.convolution.stretches import Stretches, clear_rows
from trilith.lowering.kda.convolution.taps import Taps, advance, rows_of, store_rows
from trilith.lowering.kda.prefill_slots import Pool, Slots
from trilith.lowering.kda.slots import NO_SLOT
from trilith.lowering.rules import lowers


@lowers(kda.Convolve)
def convolve(op: kda.Convolve, host: Host) -> list[Value]:
    Chunks(op.x, op.cu_seqlens).assert_state_count(op.initial_state)
    final_state = _final_state(op, host) if users(op.final_state) else op.final_state
    return [_outputs(op, host), final_state]


@lowers(kda.ConvolvePrefill)
def convolve_prefill(op: kda.ConvolvePrefill, host: Host) -> list[Value]:
    """The states are written by a later launch than the outputs, which read them."""
    chunks, (_, channels, length) = Chunks(op.x, op.cu_seqlens), op.initial_state.type.shape
    pool, states = Pool(op, chunks), take_over(op, "initial_state", host)
    y, schedule = _outputs(op, host, pool), for_states(host.target, channels, length)
    tiles = -(-channels // schedule.width)
    if length:
        with host.kernel("kda_convolve_slots", schedule.workgroup, chunks.sequences * tiles) as kernel:
            kernel.reuse_arguments()
            whole, channel = chunks.sequence(kernel, kernel.item // tiles), kernel.item % tiles * schedule.width
            slots = Slots(pool, kernel, whole)
            strip, ends = Strip(kernel, whole, channel, schedule.width, slots.source), [(whole.stop, slots.last)]
            if op.snapshot_offsets is not None:  # It goes first, since it may read the slot.
                row = slots.snapshot_row(1)
                ends.insert(0, (row, where(row < 0, NO_SLOT, slots.snapshot)))
            for row, slot in ends:
                box = Strip(kernel, whole, channel, schedule.width, slot).columns(states, 0, next_power_of_two(length))
                store_rows(strip.inputs_before(op, row, length), box, across=True)
    return [y, states]


def _outputs(op: kda.Convolve | kda.ConvolvePrefill, host: Host, pool: Pool | None = None) -> Value:
    streams = [each for each in (op.x, op.residual) if each is not None]
    schedule = for_forward(host.target, op.weight.type.shape[1], max(element_bytes(each.type) for each in streams))
    stretches, y = Stretches(op, schedule), allocate(op.y.type, [size(op.x, 0), size(op.x, 1)])
    with host.kernel("kda_convolve_tokens", schedule.workgroup, stretches.items) as kernel:
        stretch = stretches.own(kernel)
        with stretches.sequences(kernel, stretch) as (whole, first, stop):
            slots = Slots(pool, kernel, whole) if pool else None
            if slots:
                clear_rows(
                    kernel.buffer(y, 2), first, where(slots.is_padding, stop, 0), stretch.channel, schedule.width
                )
                stop = where(slots.is_padding, first, stop)
            strip = Strip(kernel, whole, stretch.channel, schedule.width, slots.source if slots else None)
            taps = Taps(kernel, op, stretch.channel, schedule.width)
            window = [Variable(each) for each in strip.inputs_before(op, first, taps.count - 1)]
            with strip.walk(streams, first, stop - first, stop, schedule.rows, window) as (done, (x, *residual)):
                inputs = [*window, *rows_of(x)]
                outputs = [taps.output(inputs[row : row + taps.count]) for row in range(schedule.rows)]
                if residual:
                    outputs = [own + added for own, added in zip(outputs, rows_of(residual[0]), strict=True)]
                store_rows(outputs, strip.box(y, first + done, schedule.rows, stop))
                advance(window, inputs[len(window) :])
        stretches.clear_outside(kernel, stretch, kernel.buffer(y, 2))
    return y


def _final_state(op: kda.Convolve, host: Host) -> Value:
    chunks, (_, channels, length) = Chunks(op.x, op.cu_seqlens), op.final_state.type.shape
    schedule, states = for_states(host.target, channels, length), allocate(op.final_state.type, [chunks.sequences])
    tiles = -(-channels // schedule.width)
    if length:
        with host.kernel("kda_convolve_state", schedule.workgroup, chunks.sequences * tiles) as kernel:
            whole = chunks.sequence(kernel, kernel.item // tiles)
            strip = Strip(kernel, whole, kernel.item % tiles * schedule.width, schedule.width)
            box = strip.columns(states, 0, next_power_of_two(length))
            store_rows(strip.inputs_before(op, whole.stop, length), box, across=True)
    return states
