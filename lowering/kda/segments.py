"""Where long sequences are split, for when there are too few heads to fill the chip."""

from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.language.arithmetic import Expr, ceil_div, maximum, minimum, where
from trilith.lowering.cuts import boundary, last_at_most
from trilith.lowering.host import KernelScope, size
from trilith.lowering.kda.chunks import Chunks, Span

# These are an H100's, and serve for every target, so that a split falls in the same places on all.
_WORKGROUPS = 132
_LEAST_CHUNKS = 4
_SHARES_LEFT_WHOLE = 3  # The memory keeps a scan busy for two shares, and the summaries would take a third.


def _segment_chunks(share: Expr, chunks: Expr) -> Expr:
    """With fewer than the root of chunks / 2, the chain would lose more than the scans gain. Newton gives that."""
    guess = 6 + chunks // 128
    return maximum(maximum(share, (guess + chunks // (2 * guess)) // 2), _LEAST_CHUNKS)


class Segments:
    """Runs of whole chunks, numbered as chunks are. Every sequence has one, even if it is empty.

    A *share* is as many chunks as let all the segments run at once. A packed sequence of few shares is left whole.
    """

    def __init__(self, v: Value, cu_seqlens: Value | None) -> None:
        self.chunks, self._cu_seqlens, self._length = Chunks(v, cu_seqlens), cu_seqlens, size(v, 1)
        (_, _, heads, width), chunks = v.type.shape, ceil_div(self._length, CHUNK)
        wanted = _WORKGROUPS // (heads * -(-width // 64)) // maximum(size(v, 0), 1)
        self._share = ceil_div(chunks, maximum(wanted, 1))
        self._rows = _segment_chunks(self._share, chunks) * CHUNK
        self._each = maximum((self._length + self._rows - 1) // self._rows, 1)
        if cu_seqlens is None:
            self.count = self.chunks.sequences * self._each
        else:
            self.count = self._length // self._rows + self.chunks.sequences

    def _rows_of(self, kernel: KernelScope, whole: Span) -> Expr:
        """Of each of a sequence's segments but the last."""
        rows = kernel.number(self._rows)
        if self._cu_seqlens is None:
            return rows
        is_short = whole.chunk_count <= _SHARES_LEFT_WHOLE * kernel.number(self._share)
        return where(is_short, maximum(whole.stop - whole.first, 1), rows)

    def first_number(self, kernel: KernelScope, sequence: Expr) -> Expr:
        if self._cu_seqlens is None:
            return sequence * kernel.number(self._each)
        first = boundary(kernel.buffer(self._cu_seqlens), sequence, kernel.number(self._length))
        return first // kernel.number(self._rows) + sequence

    def segment(self, kernel: KernelScope, number: Expr) -> tuple[Span, Span]:
        """The segment, and its whole sequence. An unused number gives an empty segment that does not end it."""
        if self._cu_seqlens is None:
            owner = number // kernel.number(self._each)
        else:
            sequences = maximum(kernel.number(self.chunks.sequences), 1)
            owner = last_at_most(number, sequences, lambda each: self.first_number(kernel, each))
        whole, earlier = self.chunks.sequence(kernel, owner), number - self.first_number(kernel, owner)
        rows = self._rows_of(kernel, whole)
        first = whole.first + maximum(earlier, 0) * rows
        is_used = (earlier == 0) | ((earlier > 0) & (first < whole.stop))
        stop = where(is_used, minimum(first + rows, whole.stop), -1)
        return Span(owner, first, stop, whole.number_at(first)), whole

    def first_and_last(self, kernel: KernelScope, whole: Span) -> tuple[Expr, Expr]:
        """The numbers of a sequence's segments."""
        first = self.first_number(kernel, whole.sequence)
        return first, first + maximum(whole.stop - whole.first - 1, 0) // self._rows_of(kernel, whole)

    def mirrored(self, kernel: KernelScope, number: Expr, whole: Span) -> Expr:
        """The number that a segment has if those of its sequence are counted from the end."""
        first, last = self.first_and_last(kernel, whole)
        return last - (number - first)
