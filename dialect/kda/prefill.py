"""`kda.chunk` as servers call it: on a pool of states, and keeping states along the way for their prefix caches."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from trilith.dialect.fields import INTEGERS, WIDE, Axis, Count, Field, Flag, Result, Tensor, Updated
from trilith.dialect.kda.base import CHUNK, ROWS, STATE, B, N, Sequences, T, V, check_slots, state_layout
from trilith.dialect.kda.chunked import Chunked, Scanning, SegmentStarts
from trilith.dialect.kda.recurrent import OUT, POOL
from trilith.dialect.spec import Declaration, expect


def _most_chunks(op: Declaration) -> int:
    count: int = (op.size(T) + CHUNK - 1) // CHUNK
    return count if op.cu_seqlens is None else count + max(op.size(N) - 1, 0)


_SNAPSHOTS = Tensor(
    (Axis("snapshot count", dynamic=True, least=0), *STATE), optional=True, strided="aligned", expected=state_layout
)
_CHUNK_STATES = B, Axis("listed chunk count", dynamic=True, least=0, size=_most_chunks), *STATE


class Resuming(Sequences):
    """An op whose sequences may have their states in slots of `initial_state`, which is then a pool."""

    slots = Tensor((N,), INTEGERS, optional=True, strided="any", public="ssm_state_indices")
    has_initial_state = Tensor((N,), ("i1", *INTEGERS), optional=True, strided="any")
    null_slot = Count(-1, default=-1)

    def check(self) -> None:
        super().check()
        for name in ("slots", "has_initial_state"):
            needed = getattr(self, name) is not None
            expect(not needed or self.initial_state is not None, name, "a tensor", "None, since initial_state is None")


class Snapshotting(Resuming):
    """One that may also keep each sequence's state after `snapshot_offsets` tokens."""

    snapshot_offsets = Tensor((N,), INTEGERS, optional=True, strided="any")
    snapshot_slots = Tensor((N,), INTEGERS, optional=True, strided="any", public="snapshot_indices")

    def check(self) -> None:
        super().check()
        has_buffer = self.is_given("snapshots")
        if self.snapshot_offsets is None:
            has_place = has_buffer or self.snapshot_slots is not None
            expect(not has_place, "snapshot_offsets", None, "the number of tokens before each sequence's snapshot")
        elif not has_buffer:
            expect(self.slots is not None, "snapshots", None, "a buffer for the snapshots, since there is no pool")
            expect(self.snapshot_slots is not None, "snapshot_slots", None, "a slot of the pool for each snapshot")

    def check_call(self) -> None:
        super().check_call()
        if self.is_given("snapshots") and self.snapshot_slots is None:
            found, count = self.shape("snapshots")[0], self.size(N)
            expect(found == count, "snapshots", f"{found} states", f"{count}, one for each sequence")

    def check_slot_values(self, step: int) -> None:
        """Snapshots are taken at multiples of `step`."""
        if self.slots is not None:
            check_slots(self, self.slots[:, None].tolist(), len(self.initial_state))
        if self.snapshot_offsets is None:
            return
        offsets, edges = self.snapshot_offsets.tolist(), self.cu_seqlens
        lengths = [self.size(T)] * self.size(N) if edges is None else [b - a for a, b in pairwise(edges.tolist())]
        fit = all(at < 0 or (at <= length and at % step == 0) for at, length in zip(offsets, lengths, strict=True))
        expected = f"{f'multiples of {step}' if step > 1 else 'numbers'} up to the lengths {lengths}, or -1"
        expect(fit, "snapshot_offsets", offsets, expected)
        if self.snapshot_slots is not None:
            table = [[slot] * (at >= 0) for slot, at in zip(self.snapshot_slots.tolist(), offsets, strict=True)]
            if is_inside := not self.is_given("snapshots"):
                table = [[*row, own] for row, own in zip(table, self.slots.tolist(), strict=True)]
            check_slots(self, table, len(self.initial_state if is_inside else self.snapshots), "snapshot_slots")


class _Writing(Snapshotting):
    """The IR's results, which are updates wherever the op is given a tensor to write to."""

    snapshots = _SNAPSHOTS
    out = Tensor((*ROWS, V), like="v", optional=True)
    output, final_state = Updated(like="out"), Updated(like="initial_state")
    chunk_states = Result(_CHUNK_STATES, like="v")
    new_snapshots = Updated(like="snapshots")

    def variants(self) -> Mapping[str, Field[Any]]:
        states = Result((N, *STATE), WIDE)
        found = dict(super().variants())
        found |= {"final_state": states} if self.slots is None else {"initial_state": POOL}
        found |= {"new_snapshots": states} if self.snapshots is None else {}
        return found | ({"output": Result(like="v")} if self.out is None else {})


class Prefill(_Writing, Chunked, name="kda.prefill"):
    """What `kda.chunk` gives, with no backward op. A result that nothing uses is not written, unless it is an update.

    With `slots`, sequence n starts from initial_state[slots[n]], and `final_state` is that pool with each sequence's
    last state in its slot. It starts from zero where `has_initial_state` is 0. `null_slot`, and any number outside the
    pool, is padding: such a sequence has the output zero and writes no state. One without tokens leaves its slot alone.

    If snapshot_offsets[n] is a multiple of 64 from 0 to the sequence's length, the state after that many tokens goes to
    `snapshots`, or else to the pool, at snapshot_slots[n] or at n. `chunk_states` has the state that enters each chunk,
    sequence after sequence, and then zeros. `output` takes the place of `out`.
    """


class PrefillStarts(Resuming, SegmentStarts, name="kda.prefill_starts"):
    """`kda.segment_starts` for `kda.prefill_scan`."""

    def variants(self) -> Mapping[str, Field[Any]]:
        return {} if self.slots is None else {"initial_state": POOL}


class PrefillScan(_Writing, Scanning, name="kda.prefill_scan"):
    """The serial stage of `kda.prefill`. With `starts`, from `kda.prefill_starts`, it does not read `initial_state`."""


class _Call(Snapshotting, Chunked):
    """A call of `kda.prefill`. To torch there are two ops, since only one of them changes `initial_state`."""

    snapshots, out = _SNAPSHOTS, OUT
    return_intermediate_states = Flag(default=False)
    output = Result(like="v", unless="out")
    chunk_states = Result(_CHUNK_STATES, like="v", when="return_intermediate_states")

    def expand(self) -> Sequence[Any]:
        op = Prefill.taking(self)
        own = {"written": op.output, "pool": op.final_state}
        names = [name for name, spec in self.specs.items() if isinstance(spec, Result) and self.returns(spec)]
        return [own[name] if name in own else getattr(op, name) for name in names]

    def check_values(self) -> None:
        super().check_values()
        self.check_slot_values(CHUNK)


class UnpooledPrefill(_Call, torch="kda_prefill", reference="prefill:prefill"):
    output_final_state = Flag(default=False)
    final_state = Result((N, *STATE), WIDE, when="output_final_state")
    new_snapshots, written = Updated(like="snapshots"), Updated(like="out")

    def check_call(self) -> None:
        super().check_call()
        expect(self.slots is None, "slots", "a tensor", "None: a pool has an op of its own")


class PooledPrefill(_Call, torch="kda_pooled_prefill", reference="prefill:prefill"):
    initial_state, slots = POOL, Tensor((N,), INTEGERS, strided="any", public="ssm_state_indices")
    pool, new_snapshots, written = Updated(like="initial_state"), Updated(like="snapshots"), Updated(like="out")
