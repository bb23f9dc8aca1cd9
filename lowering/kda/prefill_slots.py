"""Where a prefill finds a sequence's state, and where it leaves that and its snapshot."""

from dataclasses import dataclass

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.language.arithmetic import Expr, lift, where
from trilith.language.tiles import as_index
from trilith.lowering.host import KernelScope, size
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.slots import NO_SLOT, last_slot, slot_of


class Pool:
    """The host's side. It measures the buffers of states, since a producer may not touch one that its kernel writes."""

    def __init__(self, op: kda.Resuming, chunks: Chunks) -> None:
        self.op, apart = op, op.fields().get("snapshots")
        self.has_snapshots_inside, self.snapshots = apart is None, op.initial_state if apart is None else apart
        self.counts = {states: size(states, 0) for states in (op.initial_state, self.snapshots) if states is not None}
        chunks.assert_entries(op, "initial_state" if op.slots is None else "slots", "snapshot_offsets")
        if apart is not None and op.snapshot_slots is None:
            chunks.assert_entries(op, "snapshots")


@dataclass(frozen=True)
class Slots:
    """Of the sequence `whole`. Each may be NO_SLOT."""

    pool: Pool
    kernel: KernelScope
    whole: Span

    @property
    def own(self) -> Expr:
        return self._among(self._op.initial_state, self._op.slots)

    @property
    def is_padding(self) -> Expr:
        return lift(False) if self._op.slots is None else self.own == NO_SLOT

    @property
    def source(self) -> Expr:
        if self._op.has_initial_state is None:
            return self.own
        return where(self._read(self._op.has_initial_state) != 0, self.own, NO_SLOT)

    @property
    def last(self) -> Expr:
        return last_slot(self._op, self.whole, self.own)

    @property
    def snapshot(self) -> Expr:
        """Never the sequence's own slot, which may yet be read."""
        slot, is_refused = self._among(self.pool.snapshots, self._op.snapshot_slots), self.is_padding
        return where(is_refused | (slot == self.own) if self.pool.has_snapshots_inside else is_refused, NO_SLOT, slot)

    def snapshot_row(self, step: int) -> Expr:
        """The row of the first token after the snapshot, or -1 if there is none at a multiple of `step`."""
        offset, whole = as_index(self._read(self._op.snapshot_offsets)), self.whole
        is_taken = (offset >= 0) & (offset <= whole.stop - whole.first) & (offset & (step - 1) == 0)
        return where(is_taken, whole.first + offset, -1)

    @property
    def _op(self) -> kda.Resuming:
        return self.pool.op

    def _among(self, states: Value, slots: Value | None) -> Expr:
        if slots is None:
            return self.whole.sequence
        count = self.kernel.number(self.pool.counts[states])
        return slot_of(self._op, slots, self.kernel.buffer, self.whole.sequence, count)

    def _read(self, vector: Value) -> Expr:
        return self.kernel.buffer(vector).read(self.whole.sequence)
