"""Which queries take which body.

Lists that overlap make a short union, which is the cheaper way at any length. So a span goes by keys only if the span
before it had a long union. Its own union would tell better, but then a token's bits would depend on later tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeAlias

from trilith.dialect import nsa
from trilith.language.arithmetic import Expr, ceil_div, maximum, when, where
from trilith.lowering.host import Host, KernelScope, index, size
from trilith.lowering.nsa.schedules import SelectionSchedule
from trilith.lowering.nsa.sequences import Queries, Span
from trilith.lowering.nsa.unions import Unions
from trilith.lowering.nsa.walks import Lists, Place

Selection: TypeAlias = nsa.SelectedAttention | nsa.SelectedBackward


class Division:
    """`walk` serves the queries that do not go by keys, if there can be any. Of each list, only `slots` are read."""

    def __init__(self, host: Host, op: Selection, schedule: SelectionSchedule, skips_forced: bool = False) -> None:
        """With `skips_forced` a list is ascending and uncut, so the forced blocks lie at its two ends."""
        self._host, self._op, self._schedule, self.skips_forced = host, op, schedule, skips_forced
        self.slots = range(1, max(op.slots - nsa.FORCED_BLOCKS, 1) + 1) if skips_forced else range(op.slots)
        self.walk: Lists | Unions | None = None
        if not schedule.keys_outermost or schedule.partials.after_queries:
            self.walk = (Unions if schedule.merges_lists else Lists)(host, op, schedule, skips_forced)
        self.span_tokens = self.walk.tokens if isinstance(self.walk, Unions) else schedule.partials.span_tokens
        self._after_queries = -(-schedule.partials.after_queries // self.span_tokens) * self.span_tokens
        if schedule.keys_outermost:
            self._find_candidates()

    def _find_candidates(self) -> None:
        """The spans that the sizes alone do not rule out. They are the last ones of each element of the batch."""
        batch, queries, keys = size(self._op.q, 0), size(self._op.q, 1), size(self._op.k, 1)
        self._queries, self._first_row = Queries(self._host, self._op, self.span_tokens), index(self._after_queries)
        if isinstance(self.walk, Unions):
            self._first_row = maximum(self._first_row, self._schedule.partials.after_position - (keys - queries))
        self._skipped = self._first_row // self.span_tokens
        self._kept = where(
            queries > self._first_row, ceil_div(self._queries.count, maximum(batch, 1)) - self._skipped, 0
        )
        self.candidates = batch * self._kept

    def candidate(self, kernel: KernelScope, number: Expr) -> Span:
        return self._queries.span(
            kernel, number + (number // kernel.number(self._kept) + 1) * kernel.number(self._skipped)
        )

    def goes_by_keys(self, kernel: KernelScope, span: Span, group: Expr) -> Expr:
        """Without unions, each token of a span gives the span's answer."""
        partials, taken = self._schedule.partials, (span.first < span.stop) & (span.preceding >= self._after_queries)
        if isinstance(self.walk, Unions):
            taken &= (span.position >= partials.after_position) & (span.first >= kernel.number(self._first_row))
            taken &= self.walk.length(kernel, span.number - 1, group) > partials.union_blocks * len(self.slots)
        return taken

    @contextmanager
    def by_queries(self, name: str, walk: Lists | Unions) -> Iterator[tuple[KernelScope, Place]]:
        """A kernel whose `with` block gets each piece of the walk that does not go by keys."""
        with self._host.kernel(name, self._schedule.workgroup, walk.items) as kernel:
            place, is_divided = walk.enter(kernel), self._schedule.keys_outermost
            with when(~self.goes_by_keys(kernel, place.span, place.group)) if is_divided else nullcontext():
                yield kernel, place
