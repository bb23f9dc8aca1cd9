"""`kda_scan` in one launch with `kda_prepare`, so that the tiles between them need not leave the L2 cache.

The chunks are prepared in the order in which the scans want them: those of as many heads as are scanned at once, from a
sequence's start to its end, and then those of the next heads. Every preparing workgroup raises its flag, even one with
no chunk, so no boundaries can make a scan wait for ever.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.scalars import element_info
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, maximum, where
from trilith.language.tiles import unsigned
from trilith.lowering.flags import Flags
from trilith.lowering.host import Host, KernelScope
from trilith.lowering.kda.chunks import Chunks, Span


@dataclass(frozen=True)
class Handover:
    chunks: Chunks
    heads: int
    scans: int  # heads that are scanned while others are prepared
    flags: Flags
    read_once: frozenset[Value]  # the buffers of prepared tiles that only one operand of one op takes

    @classmethod
    def for_prepare(cls, op: kda.Prepare, host: Host, scans: int, buffers: Iterable[Value | None]) -> "Handover | None":
        """A split scan wants all its chunks at once, and one in f16 may want them again."""
        readers = users(op.decays)
        is_split = any(isinstance(each, kda.SegmentStarts) for each in readers)
        is_scanned = any(isinstance(each, kda.Scanning) for each in readers) and not is_split
        if not (scans and is_scanned) or element_info(op.q.type).lacks_range:
            return None
        chunks, heads = Chunks(op.q, op.cu_seqlens), op.decays.type.shape[1]
        read_once = (each for each, result in zip(buffers, op.results, strict=True) if len(list(result.uses)) == 1)
        return cls(chunks, heads, scans, Flags(host, "kda_lower_flags", chunks.count * heads), frozenset(read_once))

    @classmethod
    def of(cls, host: Host, decays: Value) -> "Handover | None":
        return host.once((cls, decays), lambda: None)

    def attach(self, host: Host, decays: Value) -> None:
        host.once((type(self), decays), lambda: self)

    def place(self, kernel: KernelScope) -> tuple[Span, Expr]:
        """The chunk and the head of a preparing workgroup."""
        number = kernel.item // self.heads
        whole, head = self.chunks.around(kernel, number), kernel.item % self.heads
        if self._together < self.heads:
            turn, count = unsigned((kernel.item - whole.number * self.heads) // self._together), whole.chunk_count
            is_used = (whole.number <= number) & (number < whole.number + count)
            group = turn // maximum(count, 1)
            number = where(is_used, whole.number + turn - group * count, number)
            head = where(is_used, group * self._together + kernel.item % self._together, head)
        return whole.chunk(number), head

    def wait(self, kernel: KernelScope, whole: Span, row: Expr, head: Expr) -> None:
        """For the workgroup that prepares the sequence's chunk at `row`. This inverts `place`."""
        turn = head // self._together * whole.chunk_count + (whole.number_at(row) - whole.number)
        item = whole.number * self.heads + turn * self._together + head % self._together
        self.flags.wait(kernel, item)

    @property
    def _together(self) -> int:
        return max(count for count in range(1, self.scans + 1) if self.heads % count == 0)
