"""The serial stage of the backward pass, whole or split at the same places as the forward one."""

from dataclasses import replace

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.scalars import element_info
from trilith.dialect.structure import users
from trilith.language.arithmetic import when
from trilith.lowering.host import Host, allocate, runtime_assert, size
from trilith.lowering.kda.attempts import Attempt
from trilith.lowering.kda.backward.gradient import Gradient
from trilith.lowering.kda.backward.padding import clear_padding
from trilith.lowering.kda.backward.schedules import for_scan
from trilith.lowering.kda.carried import StateSlices
from trilith.lowering.kda.chain import chain
from trilith.lowering.kda.chunk_units import RowUnits, stay_between_kernels
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.summaries import Summaries
from trilith.lowering.rules import lowers


class _Scan:
    def __init__(self, op: kda.ScanBackward, host: Host) -> None:
        chunks, (_, _, heads, width) = Chunks(op.d_output, op.cu_seqlens), op.d_output.type.shape
        if op.d_final_state is not None:
            has_all = size(op.d_final_state, 0) == chunks.sequences
            runtime_assert(has_all, "'d_final_state' must have one state for each sequence")
        self.schedule = for_scan(host.target, op.d_output.type.element_type, op.queries.type.shape[3], width)
        self.slices = StateSlices(self.schedule, chunks, heads, width)
        self.gives_initial = bool(users(op.d_initial_state))
        self.d_initial_state = (
            allocate(op.d_initial_state.type, [chunks.sequences]) if self.gives_initial else op.d_initial_state
        )
        self.d_states = allocate(op.d_states.type, [chunks.count])
        self.d_residuals = allocate(op.d_residuals.type, [size(op.d_output, 0), size(op.d_output, 1)])
        self.units = RowUnits(chunks, heads, width) if element_info(op.d_output.type).lacks_range else None

    def results(self, op: kda.ScanBackward, host: Host) -> list[Value]:
        if self.units:
            self.units.align(host, stay_between_kernels(op.d_states, op.d_residuals), self.d_states, self.d_residuals)
        if not stay_between_kernels(op.d_residuals):
            clear_padding(host, op.cu_seqlens, [self.d_residuals])
        return [self.d_initial_state, self.d_states, self.d_residuals]


@lowers(kda.ScanBackward)
def scan_backward(op: kda.ScanBackward, host: Host) -> list[Value]:
    scan = _Scan(op, host)
    for attempt in Attempt.all(op.d_output.type.element_type, scan.slices.count):
        with attempt.kernel(host, "kda_scan_backward", scan.schedule.workgroup, scan.slices.count) as kernel:
            gradient = Gradient(op, scan.slices, host, kernel, attempt)
            if op.d_final_state is not None:
                gradient.load(op.d_final_state, op.state_v_first, gradient.slice.number)
            gradient.carry_back(scan.d_states, scan.d_residuals, scan.units)
            if scan.gives_initial:
                gradient.decay_by_first_token()
                gradient.store(scan.d_initial_state, op.state_v_first, gradient.slice.number)
    return scan.results(op, host)


@lowers(kda.SplitScanBackward)
def split_scan_backward(op: kda.SplitScanBackward, host: Host) -> list[Value]:
    """A segment takes the gradient from D to D M + Z too. With their numbers mirrored, the same chain serves."""
    scan = _Scan(op, host)
    summaries = Summaries(op, scan.schedule)
    summaries.find(host, "kda_summarize_backward", Gradient, Gradient.carry_back)
    segments, ends = summaries.segments, chain(host, summaries, op.d_final_state, op.state_v_first)
    slices = replace(scan.slices, pieces=segments)
    for attempt in Attempt.all(op.d_output.type.element_type, slices.count):
        with attempt.kernel(host, "kda_scan_backward", scan.schedule.workgroup, slices.count) as kernel:
            gradient = Gradient(op, slices, host, kernel, attempt)
            gradient.load(ends, True, segments.mirrored(kernel, gradient.slice.number, gradient.slice.whole))
            gradient.carry_back(scan.d_states, scan.d_residuals, scan.units)
            if scan.gives_initial:
                with when(gradient.slice.number == segments.first_number(kernel, gradient.slice.whole.sequence)):
                    gradient.decay_by_first_token()
                    gradient.store(scan.d_initial_state, op.state_v_first, gradient.slice.whole.sequence)
    return scan.results(op, host)
