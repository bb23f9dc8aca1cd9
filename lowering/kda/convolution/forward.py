"""The convolution of whole sequences, and their final states, which may go to the slots of a pool."""

from functools import partial

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import users
from trilith.language.arithmetic import Variable, where
from trilith.lowering.choices import end_schedule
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
    chunks, final_state = Chunks(op.x, op.cu_seqlens), op.final_state
    chunks.assert_state_count(op.initial_state)
    if users(final_state):
        final_state = allocate(final_state.type, [chunks.sequences])
        _store_states("kda_convolve_state", op, host, final_state)
    return [_outputs(op, host), final_state]


@lowers(kda.ConvolvePrefill)
def convolve_prefill(op: kda.ConvolvePrefill, host: Host) -> list[Value]:
    """The states are written by a later launch than the outputs, which read them."""
    pool, states = Pool(op, Chunks(op.x, op.cu_seqlens)), take_over(op, "initial_state", host)
    y = _outputs(op, host, pool)
    end_schedule()
    _store_states("kda_convolve_slots", op, host, states, pool)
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


def _store_states(name: str, op: kda.Convolving, host: Host, states: Value, pool: Pool | None = None) -> None:
    """Each sequence's last one and, in a pool, its snapshot."""
    chunks, (_, channels, length) = Chunks(op.x, op.cu_seqlens), states.type.shape
    if not length:
        return
    schedule = for_states(host.target, channels, length)
    tiles = -(-channels // schedule.width)
    with host.kernel(name, schedule.workgroup, chunks.sequences * tiles) as kernel:
        kernel.reuse_arguments()
        whole, channel = chunks.sequence(kernel, kernel.item // tiles), kernel.item % tiles * schedule.width
        slots = Slots(pool, kernel, whole) if pool else None
        strip_at = partial(Strip, kernel, whole, channel, schedule.width)
        strip, ends = strip_at(slots.source if slots else None), [(whole.stop, slots.last if slots else None)]
        if slots and op.snapshot_offsets is not None:  # It goes first, since it may read the slot.
            row = slots.snapshot_row(1)
            ends.insert(0, (row, where(row < 0, NO_SLOT, slots.snapshot)))
        for row, slot in ends:
            box = strip_at(slot).columns(states, 0, next_power_of_two(length))
            store_rows(strip.inputs_before(op, row, length), box, across=True)
