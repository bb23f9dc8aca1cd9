"""Where long sequences are split, for when there are too few heads to fill the chip."""

from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.language.arithmetic import Expr, ceil_div, maximum, minimum, where
from trilith.lowering.cuts import boundary, last_at_most
from trilith.lowering.host import KernelScope, size
from trilith.lowering.kda.chunks import Chunks, Span

_WORKGROUPS = 128  # to aim for. It is no chip's own count, so that a split falls in the same places on all.
_LEAST_CHUNKS = 4


class Segments:
    """Runs of whole chunks, numbered as chunks are. Every sequence has one, even if it is empty."""

    def __init__(self, v: Value, cu_seqlens: Value | None) -> None:
        self._chunks, self._cu_seqlens, self._length = Chunks(v, cu_seqlens), cu_seqlens, size(v, 1)
        _, _, heads, width = v.type.shape
        wanted = max(_WORKGROUPS // (heads * -(-width // 64)), 1)
        self._rows = maximum(ceil_div(size(v, 0) * ceil_div(self._length, CHUNK), wanted), _LEAST_CHUNKS) * CHUNK
        self._each = maximum((self._length + self._rows - 1) // self._rows, 1)
        if cu_seqlens is None:
            self.count = self._chunks.sequences * self._each
        else:
            self.count = self._length // self._rows + self._chunks.sequences

    def rows(self, kernel: KernelScope) -> Expr:
        return kernel.number(self._rows)

    def first_number(self, kernel: KernelScope, sequence: Expr) -> Expr:
        if self._cu_seqlens is None:
            return sequence * kernel.number(self._each)
        first = boundary(kernel.buffer(self._cu_seqlens), sequence, kernel.number(self._length))
        return first // self.rows(kernel) + sequence

    def segment(self, kernel: KernelScope, number: Expr) -> tuple[Span, Span]:
        """The segment, and its whole sequence. An unused number gives an empty segment that does not end it."""
        if self._cu_seqlens is None:
            owner = number // kernel.number(self._each)
        else:
            sequences = maximum(kernel.number(self._chunks.sequences), 1)
            owner = last_at_most(number, sequences, lambda each: self.first_number(kernel, each))
        whole, earlier = self._chunks.sequence(kernel, owner), number - self.first_number(kernel, owner)
        first = whole.first + maximum(earlier, 0) * self.rows(kernel)
        is_used = (earlier == 0) | ((earlier > 0) & (first < whole.stop))
        stop = where(is_used, minimum(first + self.rows(kernel), whole.stop), -1)
        return Span(owner, first, stop, whole.number_at(first)), whole

    def mirrored(self, kernel: KernelScope, number: Expr, whole: Span) -> Expr:
        """The number that a segment has if those of its sequence are counted from the end."""
        first = self.first_number(kernel, whole.sequence)
        last = first + maximum(whole.stop - whole.first - 1, 0) // self.rows(kernel)
        return last - (number - first)
