"""The serial stage of a prefill: the scan of `scan.py`, between other first and last states.

A span with a snapshot is scanned in two *legs*, and the snapshot is stored between them. So the loop over the chunks
knows nothing of it, and the second leg does just what a call that resumes there does.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, Variable, lift, loop, when, where
from trilith.language.tiles import full, unsigned
from trilith.lowering.donation import destination, take_over
from trilith.lowering.host import Host, KernelScope, allocate, size
from trilith.lowering.kda.attempts import Attempt, passes
from trilith.lowering.kda.carried import StateSlice, StateSlices
from trilith.lowering.kda.chain import chain
from trilith.lowering.kda.chunk_states import ChunkStates
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.overlapped import new_state
from trilith.lowering.kda.prefill_slots import Pool, Slots
from trilith.lowering.kda.scan import schedule_of, summarize
from trilith.lowering.kda.segments import Segments
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.state import Sinks
from trilith.lowering.rules import lowers


@lowers(kda.PrefillStarts)
def prefill_starts(op: kda.PrefillStarts, host: Host) -> list[Value]:
    pool, firsts = Pool(op, Chunks(op.v, op.cu_seqlens)), FirstDecays.beside(host, op.decays)
    summaries = summarize(op, host)
    return [chain(host, summaries, op.initial_state, op.state_v_first, firsts, lambda *at: Slots(pool, *at).source)]


@lowers(kda.PrefillScan)
def prefill_scan(op: kda.PrefillScan, host: Host) -> list[Value]:
    scan = _Scan(op, host)
    for attempt in Attempt.all(op.v.type.element_type, scan.slices.count):
        with attempt.kernel(host, "kda_prefill_scan", scan.slices.schedule.workgroup, scan.slices.count) as kernel:
            kernel.reuse_arguments()
            _Workgroup(scan, host, kernel, attempt).run()
    buffers = scan.output, scan.final_state, scan.listed and scan.listed.buffer, scan.snapshots
    return [old if new is None else new for old, new in zip(op.results, buffers, strict=True)]


class _Scan:
    """The host's side. A result that is neither used nor an update has no buffer."""

    def __init__(self, op: kda.PrefillScan, host: Host) -> None:
        self.op, self.chunks, (_, _, heads, width) = op, Chunks(op.v, op.cu_seqlens), op.v.type.shape
        self.pool = Pool(op, self.chunks)
        pieces = self.chunks if op.starts is None else Segments(op.v, op.cu_seqlens)
        self.slices = StateSlices(schedule_of(op, host), pieces, heads, width)
        self.output = destination(op, op.output, [size(op.v, 0), size(op.v, 1)], host)
        if op.slots is None:
            self.final_state = allocate(op.final_state.type, [self.chunks.sequences]) if users(op.final_state) else None
        else:
            self.final_state = take_over(op, "initial_state", host)
        self.listed = ChunkStates(op, self.chunks) if users(op.chunk_states) else None
        self.snapshots = None if op.snapshots is None else take_over(op, "snapshots", host)


def _cut(pool: Pool, kernel: KernelScope, found: StateSlice) -> Expr:
    """The row of the snapshot if this slice takes it, and otherwise -1."""
    span, row = found.span, Slots(pool, kernel, found.whole).snapshot_row(CHUNK)
    is_here = (span.first <= row) & ((row < span.stop) | span.ends(found.whole))
    return row if pool.op.starts is None else where(is_here, row, -1)


@dataclass(frozen=True)
class _Legs(StateSlices):
    """The spans before their snapshots for `leg` 0, and the rest for 1. Padding has no tokens."""

    pool: Pool
    leg: Expr | None

    def at(self, kernel: KernelScope, item: Expr) -> StateSlice:
        found = super().at(kernel, item)
        span = found.span
        if self.leg is not None:
            cut = _cut(self.pool, kernel, found)
            first = unsigned(where((self.leg == 1) & (cut >= 0), cut, span.first))
            span = Span(span.sequence, first, where(self.leg == 0, cut, span.stop), span.number_at(first))
        is_padding = Slots(self.pool, kernel, found.whole).is_padding
        return replace(found, span=replace(span, stop=where(is_padding, 0, span.stop)))


class _Workgroup:
    def __init__(self, scan: _Scan, host: Host, kernel: KernelScope, attempt: Attempt) -> None:
        self._scan, self._op, self._kernel, self._attempt = scan, scan.op, kernel, attempt
        self._state = new_state(scan.op, scan.slices, host, kernel, attempt)
        self._firsts = FirstDecays.beside(host, scan.op.decays)
        self._has_passed = Variable(lift(True))

    def run(self) -> None:
        op, state, listed = self._op, self._state, self._scan.listed
        if op.starts is not None:
            state.load(op.starts, True, state.slice.number)
        elif op.initial_state is not None:
            state.load(op.initial_state, op.state_v_first, self._slots.source)
        sinks = Sinks(partial(state.store_rows, self._scan.output))
        if listed:
            sinks = replace(sinks, leaving=listed.begin(self._kernel, state))
        if op.snapshot_offsets is None:
            self._scan_leg(None, sinks)
        else:
            first_leg = where(_cut(self._scan.pool, self._kernel, state.slice) < 0, 1, 0)
            with loop(first_leg, 2, carry=[*state.parts.values(), self._has_passed]) as leg:
                self._scan_leg(leg, sinks)
                with when(leg == 0):
                    state.store(self._scan.pool.snapshots, op.state_v_first, self._slots.snapshot)
        state.move_to(self._scan.slices)
        self._finish()

    @property
    def _slots(self) -> Slots:
        return Slots(self._scan.pool, self._kernel, self._state.slice.whole)

    def _scan_leg(self, leg: Expr | None, sinks: Sinks) -> None:
        state, slices = self._state, self._scan.slices
        state.move_to(_Legs(slices.schedule, slices.pieces, slices.heads, slices.rows, self._scan.pool, leg))
        if self._firsts:
            span = state.slice.span
            is_undecayed = self._firsts.undecayed_rows(self._kernel, span) == 1
            state.decay_by_first_token(replace(span, stop=where(is_undecayed, span.stop, 0)))
        state.scan(sinks)
        if state.size is not None:
            span, passed = state.slice.span, passes(shared(state.size).lookup(lift(0)))
            self._has_passed.set(self._has_passed & (passed | (span.stop <= span.first)))

    def _finish(self) -> None:
        op, kernel, state, scan = self._op, self._kernel, self._state, self._scan
        span, whole, head, value = state.slice.span, state.slice.whole, state.slice.head, state.slice.value
        output, values = kernel.buffer(scan.output, 2), scan.slices.schedule.values
        if self._attempt.is_on_trial:
            self._attempt.report(kernel, full((1, 1), where(self._has_passed, 1.0, 0.0)))
        with loop(span.first, where(self._slots.is_padding, span.stop, 0), CHUNK) as row:
            span.box(output, head, value, values, row).store(full((CHUNK, values), 0.0).to(output.element))
        if scan.listed:
            scan.listed.clear_unwritten(kernel, state, self._slots.is_padding)
        with when(span.ends(whole)):
            if scan.final_state is not None:
                # After a failed trial the slot keeps the state that the second attempt starts from.
                with when(self._has_passed) if self._attempt.is_on_trial else nullcontext():
                    state.store(scan.final_state, op.state_v_first, self._slots.last)
            scan.chunks.clear_outside(kernel, whole, output, head, value, values)
