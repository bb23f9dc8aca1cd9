"""In f16 the decay of a sequence's first token goes straight to the initial state, in f32.

That state may be huge and the decay tiny, and a prepared tile could not hold such a factor. So the chunk's tiles are
made as if the token did not decay. The token after a snapshot is treated alike, since a later call resumes with it.
"""

from dataclasses import dataclass

from trilith.dialect import kda
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.dialect.structure import users
from trilith.language.arithmetic import LOG2_E, Expr, exp2, when, where
from trilith.language.tiles import as_index, full
from trilith.lowering.host import Host, KernelScope, allocate
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.inputs import Gates


@dataclass(frozen=True)
class FirstDecays:
    chunks: Chunks
    buffer: Value  # a row for each sequence and head or, with snapshots, for each chunk and head
    snapshot_offsets: Value | None
    has_initial_states: bool

    @classmethod
    def for_prepare(cls, op: kda.Prepare, chunks: Chunks) -> "FirstDecays | None":
        has_initial_states = any(user.fields().get("initial_state") is not None for user in users(op.decays))
        if not has_initial_states and op.snapshot_offsets is None:
            return None
        rows = chunks.sequences if op.snapshot_offsets is None else chunks.count
        buffer = allocate(tensor_type([None, *op.decays.type.shape[1:]], f32()), [rows])
        return cls(chunks, buffer, op.snapshot_offsets, has_initial_states)

    @classmethod
    def beside(cls, host: Host, tiles: Value) -> "FirstDecays | None":
        """Those that were left out of a buffer of decays, or applied to a buffer of states."""
        return host.once((cls, tiles), lambda: None)

    def attach(self, host: Host, tiles: Value) -> None:
        host.once((type(self), tiles), lambda: self)

    def undecayed_rows(self, kernel: KernelScope, chunk: Span) -> Expr:
        """1 for a sequence's first chunk and for the one after its snapshot, and otherwise 0."""
        first = self.chunks.sequence(kernel, chunk.sequence).first
        if self.snapshot_offsets is None:
            return where(chunk.first == first, 1, 0)
        resumes = chunk.first - first == as_index(kernel.buffer(self.snapshot_offsets).read(chunk.sequence))
        return where(resumes | (chunk.first == first) if self.has_initial_states else resumes, 1, 0)

    def store(self, gates: Gates, chunk: Span) -> None:
        kernel, extents = gates.kernel, [1, 1, next_power_of_two(self.buffer.type.shape[2])]
        with when(self.undecayed_rows(kernel, chunk) == 1):
            g = kernel.buffer(gates.op.g, 2)
            if gates.op.has_head_gate:
                raw = full((1, extents[2]), g.read(chunk.first, gates.head))
            else:
                raw = g.box([chunk.first, gates.head, 0], extents).load()
            decays = exp2(gates.log_decays(raw, 0, LOG2_E))
            kernel.buffer(self.buffer).box([self._row(chunk), gates.head, 0], extents).store(decays)

    def applied(self, kernel: KernelScope, part: Expr, span: Span, head: Expr, channel: int) -> Expr:
        """To the columns from `channel` on of the state, or its gradient, before a span with an undecayed row."""
        decays = kernel.buffer(self.buffer).box([self._row(span), head, channel], [1, 1, part.shape[1]]).load()
        return part * where(span.first < span.stop, decays, 1.0)

    def _row(self, span: Span) -> Expr:
        return span.sequence if self.snapshot_offsets is None else span.number
