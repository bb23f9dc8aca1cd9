"""The partials of all queries would be many times the output's size, so the queries take turns in one workspace."""

from collections.abc import Iterator
from contextlib import contextmanager

from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.language.arithmetic import Expr, ceil_div, clamp, maximum, minimum, when
from trilith.lowering.host import KernelScope, size, turns
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.keys_outermost.division import Division, Selection
from trilith.lowering.nsa.sequences import Span

_LSE_BYTES = 4
_TABLE_BYTES = 16  # about as many, for each entry of a list
_SMALL_BYTES = 64_000_000  # In a smaller slab the launches would take as long as the work.


class Slabs:
    """The spans that may go by keys, as `count` even runs of `spans`. Kernels that take `turn` run for each.

    A slab's partials are rows of `width` of `element`. With its tables they take at most `most_bytes`, and unless that
    is little, no more than q would if it had a row for every key.
    """

    def __init__(self, op: Selection, division: Division, most_bytes: int, width: int, element: ir.Type) -> None:
        heads, slots, self.division, self.element = Heads.of(op), len(division.slots), division, element
        self._groups = heads.groups
        partial_bytes = heads.queries * slots * (width * element_bytes(element) + _LSE_BYTES)
        span_bytes = division.span_tokens * (partial_bytes + heads.groups * slots * _TABLE_BYTES)
        query_bytes = size(op.k, 0) * size(op.k, 1) * (heads.queries * heads.key_width * element_bytes(heads.element))
        room = clamp(query_bytes, min(_SMALL_BYTES, most_bytes), most_bytes)
        self.count = ceil_div(division.candidates, maximum(room // span_bytes, 1))
        self.spans, self.turn = ceil_div(division.candidates, maximum(self.count, 1)), turns(self.count)
        self.items = self.spans * heads.groups
        self.capacity = self.spans * minimum(size(op.q, 1), division.span_tokens) * slots  # of one group's entries
        self.places = self.capacity * heads.groups

    @contextmanager
    def entering(self, kernel: KernelScope, item: Expr) -> Iterator[tuple[Span, Expr]]:
        """Each of a slab's `items` is a span and a group. The `with` block gets them if they go by keys."""
        number = kernel.number(self.turn) * kernel.number(self.spans) + item // self._groups
        span, group = self.division.candidate(kernel, number), item % self._groups
        with when((number < kernel.number(self.division.candidates)) & self.division.goes_by_keys(kernel, span, group)):
            yield span, group
