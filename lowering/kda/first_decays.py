"""In f16 the decay of a sequence's first token goes straight to the initial state, in f32.

That state may be huge and the decay tiny, and a prepared tile could not hold such a factor. So the chunk's tiles are
made as if the token did not decay.
"""

from dataclasses import dataclass

from trilith.dialect import kda
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.dialect.structure import users
from trilith.language.arithmetic import LOG2_E, Expr, exp2, when, where
from trilith.language.tiles import full
from trilith.lowering.host import Host, KernelScope, allocate
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.inputs import Gates


@dataclass(frozen=True)
class FirstDecays:
    chunks: Chunks
    buffer: Value  # a row for each sequence and head

    @classmethod
    def for_prepare(cls, op: kda.Prepare, chunks: Chunks) -> "FirstDecays | None":
        if all(user.fields().get("initial_state") is None for user in users(op.decays)):
            return None
        return cls(chunks, allocate(tensor_type([None, *op.decays.type.shape[1:]], f32()), [chunks.sequences]))

    @classmethod
    def beside(cls, host: Host, tiles: Value) -> "FirstDecays | None":
        """Those that were left out of a buffer of decays, or applied to a buffer of states."""
        return host.once((cls, tiles), lambda: None)

    def attach(self, host: Host, tiles: Value) -> None:
        host.once((type(self), tiles), lambda: self)

    def undecayed_rows(self, kernel: KernelScope, chunk: Span) -> Expr:
        """1 for a sequence's first chunk, and otherwise 0."""
        return where(chunk.first == self.chunks.sequence(kernel, chunk.sequence).first, 1, 0)

    def store(self, gates: Gates, chunk: Span) -> None:
        kernel, extents = gates.kernel, [1, 1, next_power_of_two(self.buffer.type.shape[2])]
        with when(self.undecayed_rows(kernel, chunk) == 1):
            g = kernel.buffer(gates.op.g, 2)
            if gates.op.has_head_gate:
                raw = full((1, extents[2]), g.read(chunk.first, gates.head))
            else:
                raw = g.box([chunk.first, gates.head, 0], extents).load()
            decays = exp2(gates.log_decays(raw, 0, LOG2_E))
            kernel.buffer(self.buffer).box([chunk.sequence, gates.head, 0], extents).store(decays)

    def applied(self, kernel: KernelScope, part: Expr, whole: Span, head: Expr, channel: int) -> Expr:
        """To the columns from `channel` on of a sequence's initial state, or of its gradient."""
        decays = kernel.buffer(self.buffer).box([whole.sequence, head, channel], [1, 1, part.shape[1]]).load()
        return part * where(whole.first < whole.stop, decays, 1.0)
