"""The state that enters each chunk, listed as FLA lists them: sequence after sequence, with no gaps between."""

from collections.abc import Callable

from trilith.dialect import kda
from trilith.dialect.kda import CHUNK
from trilith.language.arithmetic import Expr, Variable, ceil_div, loop, maximum, when, where
from trilith.language.tiles import full, uniform
from trilith.lowering.host import KernelScope, allocate, size
from trilith.lowering.kda.carried import Carried, StateBox
from trilith.lowering.kda.chunks import Chunks, Span
from trilith.lowering.kda.slots import NO_SLOT


class ChunkStates:
    def __init__(self, op: kda.PrefillScan, chunks: Chunks) -> None:
        self._op, self._chunks, count = op, chunks, ceil_div(size(op.v, 1), CHUNK)
        if op.cu_seqlens is not None:
            count += maximum(chunks.sequences - 1, 0)
        self.buffer = allocate(op.chunk_states.type, [size(op.v, 0), count])

    def begin(self, kernel: KernelScope, state: Carried) -> Callable[[Expr], None]:
        """Stores a sequence's initial state, and gives the sink for the later ones."""
        span, whole = state.slice.span, state.slice.whole
        first = self._first_number(kernel, whole)
        with when((span.first == whole.first) & (span.first < span.stop)):
            self._store(kernel, state, first)
        shift, stop = uniform(first + 1 - whole.first // CHUNK), uniform(whole.stop)

        def store(row: Expr) -> None:
            self._store(kernel, state, where(row + CHUNK < stop, shift + row // CHUNK, NO_SLOT))

        return store

    def clear_unwritten(self, kernel: KernelScope, state: Carried, is_padding: Expr) -> None:
        """Zeroes the later states of padding, and all after the last sequence's. Its last segment does that."""
        if self._op.cu_seqlens is None and self._op.slots is None:
            return
        span, whole = state.slice.span, state.slice.whole
        with when(span.ends(whole)):
            first = self._first_number(kernel, whole)
            stop, is_last = first + whole.chunk_count, whole.sequence + 1 == kernel.number(self._chunks.sequences)
            end = where(is_last, kernel.buffer(self.buffer, 2).size(0), stop)
            with loop(where(is_padding & (first < stop), first + 1, stop), end) as number:
                for channel in state.parts:
                    self._box(kernel, state, number, channel).store(full(state.shape, 0.0))

    def _first_number(self, kernel: KernelScope, whole: Span) -> Expr:
        if self._op.cu_seqlens is None:
            return whole.number
        with loop(0, whole.sequence, carry=[total := Variable(0)]) as earlier:
            total.set(total + self._chunks.sequence(kernel, earlier).chunk_count)
        return total

    def _store(self, kernel: KernelScope, state: Carried, number: Expr) -> None:
        for channel, part in state.parts.items():
            self._box(kernel, state, number, channel).store_in_rows(part)

    def _box(self, kernel: KernelScope, state: Carried, number: Expr, channel: int) -> StateBox:
        place = number, state.slice.head, state.slice.value, channel
        return StateBox(kernel.buffer(self.buffer, 2), self._op.state_v_first, place, state.shape)
