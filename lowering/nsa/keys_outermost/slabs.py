"""The partials of all queries would be many times the output's size, so the queries take turns in one workspace."""

from typing import TypeAlias

from trilith.dialect import nsa
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.language.arithmetic import ceil_div, maximum
from trilith.lowering.host import size, turns
from trilith.lowering.nsa.branch import Heads

Selection: TypeAlias = nsa.SelectedAttention | nsa.SelectedBackward

_LSE_BYTES = 4


class Slabs:
    """The rows of q, as `count` even runs of `tokens`. Of each list, only `slots` can give a partial.

    A slab's partials, rows of `width` of `element`, take at most `most_bytes`. Kernels that take `turn` run for each.
    """

    def __init__(
        self, op: Selection, most_bytes: int, width: int, element: ir.Type, skips_forced: bool = False
    ) -> None:
        """With `skips_forced` a list is ascending and uncut, so the forced blocks lie at its two ends."""
        self.element, self.skips_forced = element, skips_forced
        self.slots = range(1, max(op.slots - nsa.FORCED_BLOCKS, 1) + 1) if skips_forced else range(op.slots)
        heads, rows = Heads.of(op), size(op.q, 0) * size(op.q, 1)
        token_bytes = heads.queries * len(self.slots) * (width * element_bytes(element) + _LSE_BYTES)
        self.count = ceil_div(rows, max(most_bytes // token_bytes, 1))
        self.tokens, self.turn = maximum(ceil_div(rows, maximum(self.count, 1)), 1), turns(self.count)
        self.capacity = self.tokens * len(self.slots)  # the entries of one group's lists in one slab
        self.places = self.capacity * heads.groups
