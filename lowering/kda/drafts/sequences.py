"""Where a sequence of drafts finds its tokens and its first state, where its states go, and what each token follows."""

from functools import cache

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.language.arithmetic import Expr, Operand, compare, where
from trilith.language.tiles import Box, as_index
from trilith.lowering.host import KernelScope
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.slots import NO_SLOT, slot_of

ROOT = -1  # the parent that stands for the pool's state


class Drafts:
    """One sequence. If it only pads, its slot and its row are both NO_SLOT."""

    def __init__(self, op: kda.Drafting, kernel: KernelScope, chunks: Chunks, number: Expr) -> None:
        self._op, self.buffer, self.span = op, cache(kernel.buffer), chunks.sequence(kernel, number)
        self.length = self.span.stop - self.span.first
        slot = slot_of(op, op.slots, self.buffer, number, self.buffer(getattr(op, op.pool_name)).size(0))
        row = number if op.rows is None else as_index(self.buffer(op.rows).read(number))
        self.is_real = (slot != NO_SLOT) & compare("below", row, self.buffer(op.states).size(0))
        self.slot, self.row = (where(self.is_real, each, NO_SLOT) for each in (slot, row))

    def tokens(self, x: Value, first: Expr, count: int, origins: list[Operand], extents: list[int]) -> Box:
        """Of a tensor that starts with the batch and the length. The tokens may run on into the next sequence."""
        place = (self.span.sequence, first) if self._op.cu_seqlens is None else (0, self.span.first + first)
        return self.buffer(x).box([*place, *origins], [1, count, *extents])

    def row_for(self, token: Expr) -> Expr:
        return where(token < self.length, self.row, NO_SLOT)

    def parent(self, token: Expr) -> Expr:
        """An earlier token, or ROOT. The pool's state is made of tokens too, each of which follows the one before."""
        parents = self.buffer(self._op.parents)
        parent = as_index(parents.read(self.span.sequence, token))
        parent = where(compare("below", parent, token), parent, ROOT)
        return where(compare("below", token, parents.size(1)), parent, token - 1)
