"""Where sequences and their chunks lie, for batches and for packed sequences alike. No table is needed.

Kernels see batch and length as one axis of rows. Boundaries come from a tensor and so are never trusted: they are
clamped to the buffers.
"""

from dataclasses import dataclass

from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.spec import Declaration
from trilith.language.arithmetic import Expr, Operand, ceil_div, loop, maximum, minimum, where
from trilith.language.tiles import Box, Buffer, full, uniform, unsigned
from trilith.lowering.cuts import boundary, last_at_most
from trilith.lowering.host import KernelScope, runtime_assert, size


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence, from the start of a chunk. There are none if `stop <= first`."""

    sequence: Expr
    first: Expr  # row
    stop: Expr
    number: Expr  # of the first chunk

    def box(self, buffer: Buffer, head: Expr, column: Operand, columns: int, row: Expr | None = None) -> Box:
        """Of a [rows, heads, width] buffer, the chunk at `row`; by default the first."""
        first = self.first if row is None else unsigned(row)
        return buffer.sequence_box([first, head, column], [CHUNK, 1, columns], self.stop)

    @property
    def chunk_count(self) -> Expr:
        return ceil_div(maximum(self.stop - self.first, 0), CHUNK)

    def number_at(self, row: Expr) -> Expr:
        """Of the chunk that starts at `row`. In this form a loop over the chunks holds one number, not two."""
        return self.number - self.first // CHUNK + row // CHUNK

    def chunk(self, number: Expr) -> "Span":
        first = self.first + maximum(number - self.number, 0) * CHUNK
        return Span(self.sequence, first, where(number < self.number, first, minimum(first + CHUNK, self.stop)), number)

    def warp_uniform(self) -> "Span":
        """A packed sequence's span comes from loads, and so would take registers in every lane."""
        return Span(*map(uniform, (self.sequence, self.first, self.stop, self.number)))

    def ends(self, whole: "Span") -> Expr:
        return self.stop == whole.stop


class Chunks:
    """The tokens of a tensor, as `sequences` sequences and `count` chunk numbers, some of which may be unused."""

    def __init__(self, tokens: Value, cu_seqlens: Value | None) -> None:
        self._length, self._cu_seqlens = size(tokens, 1), cu_seqlens
        if cu_seqlens is None:
            self.sequences = size(tokens, 0)
            self.count = self.sequences * ceil_div(self._length, CHUNK)
        else:
            self.sequences = size(cu_seqlens, 0) - 1
            self.count = self._length // CHUNK + self.sequences

    def assert_state_count(self, initial_state: Value | None) -> None:
        if initial_state is not None:
            runtime_assert(
                size(initial_state, 0) == self.sequences, "'initial_state' must have one state for each sequence"
            )

    def assert_entries(self, op: Declaration, *names: str) -> None:
        """For those of the named operands that `op` has."""
        for name in names:
            if (given := op.fields().get(name)) is not None:
                runtime_assert(size(given, 0) == self.sequences, f"'{name}' must have an entry for each sequence")

    def sequence(self, kernel: KernelScope, sequence: Expr) -> Span:
        length = kernel.number(self._length)
        if self._cu_seqlens is None:
            return Span(sequence, sequence * length, (sequence + 1) * length, sequence * ceil_div(length, CHUNK))
        edges = kernel.buffer(self._cu_seqlens)
        first = boundary(edges, sequence, length)
        return Span(sequence, first, boundary(edges, sequence + 1, length), first // CHUNK + sequence)

    def _owner(self, kernel: KernelScope, number: Expr) -> Expr:
        length = kernel.number(self._length)
        if self._cu_seqlens is None:
            return number // ceil_div(length, CHUNK)
        edges = kernel.buffer(self._cu_seqlens)
        return last_at_most(number, edges.size(0), lambda each: boundary(edges, each, length) // CHUNK + each)

    def around(self, kernel: KernelScope, number: Expr) -> Span:
        """The sequence that has this chunk. It has no such chunk if the number is unused."""
        return self.sequence(kernel, self._owner(kernel, number))

    def chunk(self, kernel: KernelScope, number: Expr) -> Span:
        return self.around(kernel, number).chunk(number)

    def clear_outside(
        self, kernel: KernelScope, span: Span, buffer: Buffer, head: Expr, column: Operand, columns: int
    ) -> None:
        """Zeroes the rows before the first packed sequence and after the last, if `span` is that whole sequence."""
        if self._cu_seqlens is None:
            return
        is_last = span.sequence + 1 == kernel.number(self.sequences)
        before = 0, where(span.sequence == 0, span.first, 0)
        after = span.stop, where(is_last, kernel.number(self._length), 0)
        for first, stop in (before, after):
            with loop(first, stop, CHUNK) as row:
                zeros = full((CHUNK, columns), 0.0).to(buffer.element)
                buffer.box([row, head, column], [CHUNK, 1, columns], {0: stop}).store(zeros)
