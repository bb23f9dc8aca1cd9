"""The serial stage. One workgroup serves some of the values of one head, through a sequence or a segment of one."""

from functools import partial
from typing import NamedTuple

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.scalars import element_info
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, when
from trilith.language.tiles import coalesce
from trilith.lowering.host import Host, allocate, size
from trilith.lowering.kda.attempts import Attempt
from trilith.lowering.kda.carried import StateSlices
from trilith.lowering.kda.chain import chain
from trilith.lowering.kda.chunk_units import RowUnits, stay_between_kernels
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.handover import Handover
from trilith.lowering.kda.overlapped import new_state
from trilith.lowering.kda.schedules import ScanSchedule, for_scan
from trilith.lowering.kda.segments import Segments
from trilith.lowering.kda.state import Sinks, State
from trilith.lowering.kda.summaries import Summaries
from trilith.lowering.kda.units import Unit
from trilith.lowering.rules import lowers


class _Results(NamedTuple):
    """The buffers of those that something uses."""

    output: Value | None
    final_state: Value | None
    states: Value | None
    updates: Value | None


def schedule_of(op: kda.Scanning | kda.SegmentStarts, host: Host) -> ScanSchedule:
    widths, beside = (op.read_keys.type.shape[3], op.v.type.shape[3]), Handover.of(host, op.decays) is not None
    return for_scan(host.target, op.v.type.element_type, *widths, beside)


@lowers(kda.Scan)
def scan(op: kda.Scan, host: Host) -> list[Value]:
    chunks, (_, _, heads, width) = Chunks(op.v, op.cu_seqlens), op.v.type.shape
    chunks.assert_state_count(op.initial_state)
    schedule = schedule_of(op, host)
    slices = StateSlices(schedule, chunks if op.starts is None else Segments(op.v, op.cu_seqlens), heads, width)
    rows = [size(op.v, 0), size(op.v, 1)]
    buffers = _Results(
        *(
            allocate(result.type, sizes) if users(result) else None
            for result, sizes in zip(op.results, (rows, [chunks.sequences], [chunks.count], rows), strict=True)
        )
    )
    has_units = element_info(op.v.type).lacks_range and not (buffers.states is None and buffers.updates is None)
    units = [RowUnits(chunks, heads, width) for _ in range(2 * has_units)]

    for attempt in Attempt.all(op.v.type.element_type, slices.count):
        with attempt.kernel(host, "kda_scan", schedule.workgroup, slices.count) as kernel:
            state = new_state(op, slices, host, kernel, attempt)
            if op.starts is not None:
                state.load(op.starts, True, state.slice.number)
            elif op.initial_state is not None:
                state.load(op.initial_state, op.state_v_first, state.slice.number)
                state.decay_by_first_token()
            state.scan(_sinks(state, buffers, units))
            state_slice = state.slice
            with when(state_slice.span.ends(state_slice.whole)):
                if buffers.final_state is not None:
                    state.store(buffers.final_state, op.state_v_first, state_slice.whole.sequence)
                if buffers.output is not None:
                    output = kernel.buffer(buffers.output, 2)
                    chunks.clear_outside(
                        kernel, state_slice.whole, output, state_slice.head, state_slice.value, schedule.values
                    )
    if buffers.states is not None and (firsts := FirstDecays.beside(host, op.decays)):
        firsts.attach(host, buffers.states)
    if units:
        units[0].align(host, stay_between_kernels(op.states), states=buffers.states)
        units[1].align(host, stay_between_kernels(op.updates), rows=buffers.updates)
    return [old if new is None else new for old, new in zip(op.results, buffers, strict=True)]


def _sinks(state: State, buffers: _Results, units: list[RowUnits]) -> Sinks:
    def store_state(row: Expr, channel: int, part: Expr) -> None:
        state.box(buffers.states, True, state.slice.span.number_at(row), channel).store(coalesce(part))

    def store_units(row: Expr, *found: Unit) -> None:
        for buffer, unit in zip(units, found, strict=True):
            state.store_units(buffer, row, unit)

    output, updates = (
        None if each is None else partial(state.store_rows, each) for each in (buffers.output, buffers.updates)
    )
    return Sinks(output, updates, None if buffers.states is None else store_state, store_units if units else None)


@lowers(kda.SegmentStarts)
def segment_starts(op: kda.SegmentStarts, host: Host) -> list[Value]:
    Chunks(op.v, op.cu_seqlens).assert_state_count(op.initial_state)
    return [chain(host, summarize(op, host), op.initial_state, op.state_v_first, FirstDecays.beside(host, op.decays))]


def summarize(op: kda.SegmentStarts, host: Host) -> Summaries:
    summaries = Summaries(op, schedule_of(op, host))
    summaries.find(host, "kda_summarize", new_state, lambda state: state.scan(Sinks()))
    return summaries
