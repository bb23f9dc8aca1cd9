"""Selection with blocks shared between tokens.

Gathering is bound by the L2 cache, so neighbouring tokens merge their lists, and their workgroup fetches each block of
the union once. A warp passes over the blocks that none of its own tokens chose.
"""

from collections.abc import Sequence

from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.nsa import Scoring
from trilith.dialect.scalars import integer
from trilith.dialect.structure import name_of
from trilith.language.arithmetic import Expr, Operand, Variable, lift, loop, maximum, minimum, when, where
from trilith.language.tiles import as_index, bound, iota, reduce, reshape, running_sum
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, runtime_assert, size
from trilith.lowering.networks import ascending, distances, partners, preceding
from trilith.lowering.nsa.branch import Heads, Rows
from trilith.lowering.nsa.schedules import Schedule
from trilith.lowering.nsa.sequences import Queries, Span
from trilith.lowering.nsa.walks import KeyTile, Place, Step
from trilith.lowering.products import WARP_ROWS

_MASK_BITS = 32
_NO_BLOCK = 2**31 // _MASK_BITS - 1


def _joined(masks: Expr, blocks: Expr) -> Expr:
    """For the first of each run of equal `blocks`, the union of the run's masks."""
    leading_block, leading_mask = blocks, masks  # of the first run in each range that has been joined
    for distance in distances(blocks):
        leading_block, next_block = partners(leading_block, distance)
        mask, next_mask = partners(leading_mask, distance)
        masks |= where(blocks == next_block, next_mask, 0)
        leading_mask = mask | where(leading_block == next_block, next_mask, 0)
    return masks


class Unions:
    """A union is a row of pairs: first its length, then each block with a mask of the tokens that chose it."""

    def __init__(self, host: Host, op: Scoring, schedule: Schedule, skip_forced: bool) -> None:
        self._op, self._heads, self._schedule, self._skip_forced = op, Heads.of(op), schedule, skip_forced
        self.tokens = schedule.rows // self._heads.group_size
        self._queries = Queries(host, op, self.tokens)
        self.items = self._queries.count * self._heads.groups
        self._unions = self._merge(host)

    def length(self, kernel: KernelScope, span: Expr, group: Expr) -> Expr:
        return kernel.buffer(self._unions).read(group * kernel.number(self._queries.count) + span, 0, 0)

    def _locate(self, kernel: KernelScope) -> tuple[Span, Expr]:
        """Groups change slowest, so that the keys and values in use at one time fit the L2 cache."""
        spans = kernel.number(self._queries.count)
        return self._queries.span(kernel, kernel.item % spans), kernel.item // spans

    def _merge(self, host: Host) -> Value:
        """Sorting brings each block's choosers together, and the first of them writes the pair."""
        length = self.tokens * self._op.slots + 1
        shape = [ir.ShapedType.get_dynamic_size(), length, 2]
        unions = allocate(ir.MemRefType.get(shape, integer(32)), [self.items])
        most = _NO_BLOCK * self._op.block_size
        runtime_assert(size(self._op.k, 1) <= most, f"'k' of {name_of(self._op)} must not be longer than {most}")
        spans = (2**31 - 1) // (length * 2 * self._heads.groups)
        runtime_assert(
            self._queries.count <= spans, f"'q' of {name_of(self._op)} must not pass {spans * self.tokens} rows"
        )
        with host.kernel("nsa_merge_lists", Workgroup(warps=1), self.items) as kernel:
            choices = ascending(self._choices(kernel))
            blocks, tokens = choices // _MASK_BITS, choices % _MASK_BITS
            first = ((blocks != preceding(blocks, -1)) & (blocks != _NO_BLOCK)).to(integer(32))
            pair, out = kernel.item * length + running_sum(first), kernel.buffer(unions, 3)
            for field, values in enumerate((blocks, _joined(lift(1) << tokens, blocks))):
                out.scatter(where(first != 0, pair * 2 + field, -1), values)
            out.box([kernel.item * length * 2], [1]).store(reduce(first, "sum"))
        return unions

    def _choices(self, kernel: KernelScope) -> Expr:
        """One row, with each entry of the span's lists as `block * _MASK_BITS + token`."""
        op, (span, group) = self._op, self._locate(kernel)
        shape = self.tokens, next_power_of_two(op.slots)
        lists = Rows(span.first, self.tokens, group, 1, {0: span.stop})
        blocks = as_index(lists.vectors(kernel.buffer(op.block_indices, 2), shape[1]).load())
        token, slot = iota(shape, 0), iota(shape, 1)
        position = span.position + token
        own = maximum(position, 0) // op.block_size
        first, last = (1, own - 2) if self._skip_forced else (0, own)
        valid = (slot < op.slots) & (position >= 0) & (position <= span.last_position)
        valid &= (blocks >= first) & (blocks <= last)
        if op.block_counts is not None:
            valid &= slot < as_index(lists.column(kernel.buffer(op.block_counts, 2)))
        return reshape(where(valid, blocks, _NO_BLOCK) * _MASK_BITS + token, (1, shape[0] * shape[1]))

    def enter(self, kernel: KernelScope) -> Place:
        (span, group), heads = self._locate(kernel), self._heads.group_size
        return Place(span, Rows(span.first, self.tokens, group * heads, heads, {0: span.stop}), group)

    def visit(self, kernel: KernelScope, place: Place, step: Step, carry: Sequence[Variable]) -> None:
        block_size, keys, rows, span = self._op.block_size, self._schedule.keys, self._schedule.rows, place.span
        parts, unions = -(-block_size // keys), kernel.buffer(self._unions)
        whole = self._skip_forced and block_size % keys == 0

        def entry(number: Operand) -> list[Expr]:
            return [unions.read(kernel.item, number // parts + 1, field) for field in range(2)]

        coming = [Variable(field) for field in entry(0)]  # read a step early, or every copy would wait for it
        steps = unions.read(kernel.item, 0, 0) * parts
        with loop(0, steps, carry=[*carry, *coming]) as number:
            block, members = (field.snapshot() for field in coming)
            for field, value in zip(coming, entry(minimum(number + 1, steps - 1)), strict=True):
                field.set(value)
            key, end = block * block_size + number % parts * keys, (block + 1) * block_size
            token = iota((rows, 1), 0) // place.rows.heads
            chosen = (members >> token & 1) != 0

            def hide(scores: Variable, hidden: float) -> None:
                if place.rows.heads < self._schedule.warp_rows or self._schedule.warp_rows > WARP_ROWS:
                    scores.set(where(chosen, scores, hidden))
                if not whole:
                    with when(key + keys > minimum(end, span.position + 1), carry=[scores]):
                        visible = minimum(end, span.position + token + 1) - key
                        scores.set(where(iota((rows, keys), 1) < visible, scores, hidden))

            stop = None if whole else minimum(end, span.last_position + 1)
            step(KeyTile(place, key, keys, stop, hide, bound(chosen)))
