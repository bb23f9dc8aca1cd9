"""Block selection, apart from the compressed branch. The queries stay, and the entries stream past them once.

A tile of keys has one entry from each of its blocks, so the entries of a block take turns and need no lane traffic.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from trilith.dialect import nsa
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import LOG2_E, Expr, Operand, Variable, ceil_div, exp2, fma, loop, maximum, where
from trilith.language.tiles import Shared, fold, full, iota, reduce
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, size
from trilith.lowering.networks import preceding
from trilith.lowering.nsa.branch import Heads, Rows, check_lengths
from trilith.lowering.nsa.pieces import Rings, inner_products
from trilith.lowering.nsa.schedules import RankingSchedule, for_ranking
from trilith.lowering.nsa.sequences import Queries, Span
from trilith.lowering.nsa.top_blocks import TopBlocks, TopKPrefilter
from trilith.lowering.rules import lowers

_COPIED_ROWS = 32


@lowers(nsa.SelectBlocks)
def select_blocks(op: nsa.SelectBlocks, host: Host) -> list[Value]:
    check_lengths(op, Expr(op.key_length))
    heads = Heads.of(op)
    schedule = for_ranking(host.target, heads)
    queries, entries = Queries(host, op, schedule.tokens, pooled=True), _by_blocks(host, op)
    result = allocate(op.result.type, [size(op.q, 0), size(op.q, 1)])

    with host.kernel("nsa_ranking", schedule.workgroup, queries.count * heads.groups) as kernel:
        # The longest spans go first, so that the last to finish are short.
        span = queries.span(kernel, kernel.number(queries.count) - 1 - kernel.item // heads.groups)
        group = kernel.item % heads.groups
        top = TopBlocks(span, schedule.tokens, op.slots, op.block_size)
        if op.slots > nsa.FORCED_BLOCKS:
            prefilter = TopKPrefilter(top, (schedule.tokens, schedule.blocks), schedule.heads)
            _Scorer(kernel, op, schedule, entries, span, group).rank(prefilter)
            prefilter.drain()
        top.store(kernel, group, op.block_counts, result)
    return [result]


def _by_blocks(host: Host, op: nsa.SelectBlocks) -> Value:
    """The entries, with as many in a row as start in one block. Only a padded copy is sure to fill its last row."""
    ratio, (_, _, groups, width) = op.block_size // op.stride, op.k.type.shape
    if ratio == 1:
        return op.k
    rows = ceil_div(size(op.k, 0) * size(op.k, 1), ratio)
    copy = allocate(tensor_type([None, 1, ratio * groups, width], op.k.type.element_type), [rows])
    with host.kernel("nsa_pad_entries", Workgroup(warps=4), ceil_div(rows * (ratio * groups), _COPIED_ROWS)) as kernel:
        origin, extents = (kernel.item * _COPIED_ROWS, 0), (_COPIED_ROWS, next_power_of_two(width))
        kernel.buffer(copy, 3).box(origin, extents).store(kernel.buffer(op.k, 3).box(origin, extents).load())
    return copy


class _QueryTile(NamedTuple):
    pieces: list[Shared]
    shift: Expr  # from each row's scaled scores to the logarithms of its probabilities
    in_group: Expr  # false for the rows that pad the group


class _Shares(NamedTuple):
    """The importance from the entries that start in each block: what counts for it, and what for the next block."""

    kept: Variable
    passed: Variable


class _Scorer:
    """Scores the blocks for one span and group.

    No key is masked: a query sees every entry that overlaps one of its free blocks, and `TopKPrefilter` drops the rest.
    """

    def __init__(
        self,
        kernel: KernelScope,
        op: nsa.SelectBlocks,
        schedule: RankingSchedule,
        entries: Value,
        span: Span,
        group: Expr,
    ) -> None:
        self._op, self._schedule, self._span, self._group, self._heads = op, schedule, span, group, Heads.of(op)
        self._ratio = op.block_size // op.stride  # the entries that start in each block
        self._q, self._lse, self._k = (kernel.buffer(each, 2) for each in (op.q, op.lse, entries))
        self._queries = Rings(1, schedule.rows, schedule.key_width, self._heads.element)
        self._keys = Rings(schedule.depth, schedule.blocks, schedule.key_width, self._heads.element)

    def rank(self, prefilter: TopKPrefilter) -> None:
        if self._heads.group_size > self._schedule.heads:
            self._sweep(prefilter, self._add_serially)
            return
        with self._tile_from(0) as tile:
            self._sweep(prefilter, partial(self._add, tile))

    def _sweep(self, prefilter: TopKPrefilter, add: Callable[[Expr, _Shares], None]) -> None:
        shape = self._schedule.tokens, self._schedule.blocks
        carried = Variable(full((shape[0], 1), 0.0))  # what the last tile's last block passed on
        stop = maximum(self._span.last_position, 0) // self._op.block_size - 1
        with loop(0, stop, shape[1], carry=[carried, *prefilter.state]) as block:
            shares = _Shares(Variable(full(shape, 0.0)), Variable(full(shape, 0.0)))
            add(block, shares)
            if self._op.entry_length == self._op.stride:
                prefilter.add(shares.kept, block)
            else:
                prefilter.add(shares.kept + preceding(shares.passed, carried), block)
                carried.set(reduce(where(iota(shape, 1) == shape[1] - 1, shares.passed, 0.0), "sum"))

    @contextmanager
    def _tile_from(self, member: Operand) -> Iterator[_QueryTile]:
        tokens, heads, group_size = self._schedule.tokens, self._schedule.heads, self._heads.group_size
        rows = Rows(self._span.first, tokens, self._group * group_size + member, heads, {})
        shift = rows.column(self._lse) * -LOG2_E
        self._queries.fill(
            lambda piece: self._q.box([rows.token, rows.head, piece.start], [tokens, heads, piece.width])
        )
        yield _QueryTile(self._queries.consume(), shift, iota((tokens * heads, 1), 0) % heads + member < group_size)
        self._queries.release()

    def _add_serially(self, block: Expr, shares: _Shares) -> None:
        with (
            loop(0, self._heads.group_size, self._schedule.heads, carry=shares) as member,
            self._tile_from(member) as tile,
        ):
            self._add(tile, block, shares)

    def _add(self, tile: _QueryTile, block: Expr, shares: _Shares) -> None:
        """An entry counts for a block by the strides that they share."""
        strides, heads, f32 = self._op.entry_length // self._op.stride, self._schedule.heads, ir.F32Type.get()
        with loop(0, self._ratio, carry=shares) as offset:
            scores = self._scores(tile.pieces, self._span.keys + block * self._ratio + offset)
            chances = exp2(fma(scores, self._op.scale * LOG2_E, tile.shift))
            mass = fold(where(tile.in_group, chances, 0.0) if self._heads.group_size % heads else chances, heads)
            beyond = maximum(offset + (strides - self._ratio), 0)
            shares.kept.set(fma(mass, (strides - beyond).to(f32), shares.kept))
            shares.passed.set(fma(mass, beyond.to(f32), shares.passed))

    def _scores(self, queries: list[Shared], entry: Expr) -> Expr:
        """Against `entry`, and its like in each block that follows."""
        origin = [entry // self._ratio, entry % self._ratio * self._heads.groups + self._group]
        self._keys.fill(lambda piece: self._k.box([*origin, piece.start], [self._schedule.blocks, 1, piece.width]))
        scores = inner_products(self._schedule.multiply, queries, self._keys.consume()).wait()
        self._keys.release()
        return scores
