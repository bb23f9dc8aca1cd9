"""The best blocks of one token and group, from the logits that the compressed branch left behind.

To pick the best again and again would be a long chain of steps. Instead each candidate counts those that beat it. That
is quadratic, so the search goes down a tree of maxima: the n best leaves lie under the n best nodes of any level.
"""

from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.nsa import FORCED_BLOCKS
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import (
    LOG2_E,
    Expr,
    Operand,
    Variable,
    clamp,
    exp2,
    fma,
    lift,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from trilith.language.tiles import Buffer, Shared, full, iota, part, reduce, rematerialize, reshape
from trilith.lowering.nsa.decoding.entries import Entries
from trilith.lowering.nsa.decoding.partials import whole_lse
from trilith.lowering.nsa.decoding.schedules import Schedule

_ABSENT = -1
_LARGEST = 2**31 - 1
_HEADS_AT_ONCE = 16
_RUN = 4  # logits in one lane's widest load
_CHILDREN = 4  # of a node of the tree
_SUMS = 2  # that a thread counts in, side by side
_FEWEST_KEPT = 16  # of a level, since each level costs two barriers


def _keys(importance: Expr, blocks: Expr, eligible: Expr) -> Expr:
    """Distinct numbers that rank as the blocks do, with ties to the lower block. Only an eligible one is positive.

    Scores are never negative, so their bits rank as integers do, and a NaN cannot derail the search.
    """
    score = where(eligible, clamp(importance.bitcast(integer(32)), 0, _LARGEST - 1) + 1, 0)
    return (score.to(integer(64)) << 32) - blocks.to(integer(64))


def _block_of(key: Expr) -> Expr:
    return 0 - key.to(integer(32))


def _shared(column: Expr) -> Shared:
    shared = Shared.allocate((column.shape[0], 1), column.element)
    shared.store(column)
    return shared


def _ranked(column: Expr, threads: int) -> tuple[Expr, Expr]:
    """How many of a column's numbers are greater than each, and the column again. All threads share the counting."""
    count, shared = column.shape[0], _shared(column)
    width = min(max(_SUMS * threads // count, 1), count)
    numbers, greater = shared.load(), Variable(full((count, width), 0))
    with loop(0, count, width, carry=[greater]) as first:
        greater.set(greater + (shared.lookup(first + iota((1, width), 1)) > numbers).to(integer(32)))
    return reduce(greater, "sum"), numbers


class Ranking:
    """`logits` is [rows, tiles, heads, keys], in base 2. `lse` is that of the compressed branch's splits."""

    def __init__(
        self, schedule: Schedule, entries: Entries, logits: Buffer, lse: Buffer, row: Expr, head: Expr, heads: int
    ) -> None:
        self._entries = entries
        self._tuning, self._threads = schedule.tuning, schedule.tuning.warps * schedule.lanes
        self._logits, self._lse, self._row, self._head, self._heads = logits, lse, row, head, heads

    def blocks(self, own: Expr, slots: int) -> "Ranked":
        """`own` is the query's block, or -1 if there is nothing to choose."""
        best = self._best(own, slots - FORCED_BLOCKS) if slots > FORCED_BLOCKS else None
        return Ranked(own, slots, best, self._threads)

    def _best(self, own: Expr, count: int) -> Shared:
        """A column that starts with the keys of the `count` best free blocks, in order."""
        kept = max(next_power_of_two(count), _FEWEST_KEPT)
        round_blocks = max(self._threads * _RUN * next_power_of_two(self._tuning.ranked_tiles), kept)
        best, shape = Shared.allocate((2 * kept, 1), integer(64)), (round_blocks // _RUN, _RUN)
        carried = Variable(0.0)
        with loop(0, own - 1, round_blocks, carry=[carried] if self._entries.strides > 1 else []) as first:
            importance = self._importance(first, round_blocks, carried)
            rematerialize()  # The logits leave no registers for the search's addresses.
            blocks = first + iota(shape, 0) * _RUN + iota(shape, 1)
            keys = _keys(importance, blocks, (blocks > 0) & (blocks < own - 1))
            ranks, finalists = _ranked(
                self._finalists(reshape(keys, (round_blocks, 1)), round_blocks, kept), self._threads
            )
            best.scatter(where(ranks < kept, ranks + where(first == 0, 0, kept), -1), finalists)
            with when(first > 0):
                best.scatter(*_ranked(best.load(), self._threads))
        return best

    def _finalists(self, level: Expr, leaves: int, kept: int) -> Expr:
        """A few times `kept` of a level's keys, among which are its `kept` best."""
        nodes = level.shape[0]
        if nodes <= kept * _CHILDREN:
            return level
        children = min(_CHILDREN, nodes // (kept * _CHILDREN))
        stored, leaders = _shared(level), Shared.allocate((kept, 1), level.element)
        parents = self._finalists(reduce(reshape(level, (nodes // children, children)), "max"), leaves, kept)
        leaders.scatter(*_ranked(parents, self._threads))
        places = iota((kept * children, 1), 0)
        parent = _block_of(leaders.lookup(places // children)) // (leaves // nodes * children)
        return stored.lookup(parent * children + places % children)

    def _importance(self, first: Expr, round_blocks: int, carried: Variable) -> Expr:
        """An entry counts for a block by the strides that they share. `carried` is from the block before `first`."""
        entries, shape, f32 = self._entries, (round_blocks // _RUN, _RUN), ir.F32Type.get()
        if entries.per_block == 1:
            return self._probabilities(first, round_blocks, 0)
        kept, passed = Variable(full(shape, 0.0)), Variable(full(shape, 0.0))  # for a block, and for the next
        with loop(0, entries.per_block, carry=[kept, passed]) as offset:
            mass = self._probabilities(first, round_blocks, entries.place(offset, self._logits.size(1)))
            beyond = maximum(offset + (entries.strides - entries.per_block), 0)
            kept.set(fma(mass, (entries.strides - beyond).to(f32), kept))
            passed.set(fma(mass, beyond.to(f32), passed))
        if entries.strides == 1:
            return kept.snapshot()
        places, column = iota(shape, 0) * _RUN + iota(shape, 1), _shared(reshape(passed, (round_blocks, 1)))
        importance = kept + where(places == 0, carried, column.lookup(places + (round_blocks - 1)))
        carried.set(column.lookup(lift(round_blocks - 1)))
        return importance

    def _probabilities(self, first: Expr, round_blocks: int, first_tile: Operand) -> Expr:
        """The group's, summed, of one entry in each block. What lies past the visible ones is junk."""
        keys, at_once = self._tuning.keys, min(self._heads, _HEADS_AT_ONCE)
        extents, shape = [1, round_blocks // keys, 1, keys], (round_blocks // _RUN, _RUN)
        padded, total = next_power_of_two(at_once), Variable(full(shape, 0.0))
        with loop(0, self._heads, at_once, carry=[total]) as member:
            head = self._head + member
            tile = first // keys + first_tile
            boxes = (self._logits.box([self._row, tile, head + step, 0], extents) for step in range(at_once))
            logits = [box.load(shape) for box in boxes]
            splits = self._lse.box([self._row, head, 0], [1, padded, self._tuning.splits]).load()
            shifts = _shared(whole_lse(splits, self._lse.size(2)) * LOG2_E).load()  # All threads need all of them.
            for step, own in enumerate(logits):
                added = total + exp2(own - part(shifts, (step, 0), (1, 1)))
                total.set(where(member + step < self._heads, added, total) if self._heads % at_once else added)
        return total.snapshot()


class Ranked:
    """A query's blocks: the forced ones, and then the others from the best down."""

    def __init__(self, own: Expr, slots: int, best: Shared | None, threads: int) -> None:
        self._own, self._slots, self._best, self._threads = own, slots, best, threads
        self.count = minimum(own + 1, slots)

    def block(self, rank: Expr) -> Expr:
        """Of one rank, or of a column of them; -1 from `count` on."""
        block = Variable(where(rank == 0, self._own, where(rank == 1, 0, self._own - 1)))
        if self._best is not None:
            with when(self.count > FORCED_BLOCKS, carry=[block]):
                key = self._best.lookup(clamp(rank, FORCED_BLOCKS, self._slots - 1) - FORCED_BLOCKS)
                block.set(where(rank < FORCED_BLOCKS, block, _block_of(key)))
        return where(rank < self.count, block, _ABSENT)

    def ascending(self) -> Expr:
        """A column of the same blocks by number, and then -1: equal scores leave the order to the tie rule."""
        places = iota((next_power_of_two(self._slots), 1), 0)
        blocks, ordered = self.block(places), Shared.allocate((places.shape[0], 1), places.element)
        ranks, negated = _ranked(where(blocks < 0, places - _LARGEST, 0 - blocks), self._threads)
        ordered.scatter(ranks, where(negated < places.shape[0] - _LARGEST, _ABSENT, 0 - negated))
        return ordered.load()
