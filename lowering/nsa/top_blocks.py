"""The best blocks of each row, kept up to date as tiles of scores go by."""

from itertools import pairwise

from trilith.dialect.definition import Value
from trilith.dialect.layout import Shape, next_power_of_two
from trilith.dialect.nsa import FORCED_BLOCKS
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, Operand, Variable, loop, maximum, minimum, when, where
from trilith.language.tiles import as_index, bound, full, iota, reduce, reshape, schedule_barrier, transpose
from trilith.lowering.host import KernelScope
from trilith.lowering.networks import ascending
from trilith.lowering.nsa.branch import Rows
from trilith.lowering.nsa.sequences import Span

_NO_SCORE = -1
_UNBEATEN = 2**31 - 1  # the score of a slot that takes no block
_NO_BLOCK = 2**31 - 1
_TOP_IMPORTANCE = 1e38  # what a NaN counts as
_LEVELS = 2  # the scores that a prefilter holds for each column
_FEWEST_HEADS = 4  # summed into a row of scores, for a prefilter's levels to fit in registers


class TopBlocks:
    """An unordered set whose first slots are left for the forced blocks. A loop that inserts must carry `state`.

    Scores are never negative, so their bits rank as integers do, and a NaN cannot derail the search.
    """

    def __init__(self, span: Span, tokens: int, slots: int, block_size: int) -> None:
        self._span, self._shape, self._slots = span, (tokens, next_power_of_two(slots)), slots
        positions = span.position + iota((tokens, 1), 0)
        self.own = where(positions < 0, -1, positions // block_size)
        # Blocks from 1 up to this one, which is left out, are free in every row.
        self.free_for_all = maximum(span.position, 0) // block_size - 1
        self.free, numbers = slots - FORCED_BLOCKS, iota(self._shape, 1)
        self._scores = Variable(where((numbers >= FORCED_BLOCKS) & (numbers < slots), _NO_SCORE, _UNBEATEN))
        self._blocks = Variable(_NO_BLOCK - numbers)
        self.state = [self._scores, self._blocks]

    def _worst(self) -> tuple[Expr, Expr]:
        """The lowest score of each row, and the highest block that has it."""
        score = reduce(self._scores, "min")
        return score, reduce(where(self._scores == score, self._blocks, 0), "max")

    def insert(self, scores: Expr, blocks: Expr, floor: Operand = 0) -> None:
        """Merges in a tile of distinct blocks, one a round. The caller knows that none below `floor` will stay."""
        bar, fresh = maximum(reduce(self._scores, "min"), floor), Variable(scores)
        rivals = reduce((scores >= bar).to(integer(32)), "sum")
        with loop(0, bound(minimum(rivals, self.free)), carry=[fresh, *self.state]):
            best, (score, worst) = reduce(fresh, "max"), self._worst()
            block = reduce(where(fresh == best, blocks, _NO_BLOCK), "min")
            fresh.set(where(blocks == block, _NO_SCORE, fresh))
            wins = (best > score) | (best == score) & (block < worst) & (best != _NO_SCORE)
            replaced = self._blocks == where(wins, worst, 0)
            self._scores.set(where(replaced, best, self._scores))
            self._blocks.set(where(replaced, block, self._blocks))

    def _cut(self, count: Expr) -> None:
        """Drops the worst until `count` are left, counting the forced blocks."""
        with loop(FORCED_BLOCKS, self._slots, carry=self.state) as slot:
            _, block = self._worst()
            self._scores.set(where(self._blocks == where(slot >= count, block, 0), _UNBEATEN, self._scores))

    def store(self, kernel: KernelScope, group: Expr, block_counts: Value | None, indices: Value) -> None:
        """Writes the span's lists for one group, each cut to its count."""
        lists = Rows(self._span.first, self._shape[0], group, 1, {0: self._span.stop})
        count: Operand = self._slots
        if block_counts is not None:
            count = minimum(as_index(lists.column(kernel.buffer(block_counts, 2))), self._slots)
        lists.vectors(kernel.buffer(indices, 2), self._shape[1]).store(self._ascending(count))

    def _ascending(self, count: Operand) -> Expr:
        """The best `count`, sorted, and then -1."""
        slots, own = iota(self._shape, 1), self.own
        if isinstance(count, Expr):
            self._cut(count)
        forced = where(slots == 0, own, where(slots == 1, 0, own - 1))
        free = where((self._scores == _NO_SCORE) | (self._scores == _UNBEATEN), _NO_BLOCK, self._blocks)
        ordered = ascending(where((slots < FORCED_BLOCKS) & (slots <= own) & (slots < count), forced, free))
        return where(ordered == _NO_BLOCK, -1, ordered)


class TopKPrefilter:
    """Feeds `TopBlocks`, whose rounds are slow, with few of the scores. A loop over scores must carry `state`.

    Each column holds its best so far until the end, which needs no lane traffic. What falls through is rarely wanted.
    """

    def __init__(self, top: TopBlocks, shape: Shape, heads: int) -> None:
        self._top, self._shape = top, shape
        levels = _LEVELS if heads >= _FEWEST_HEADS and top.free <= shape[1] else 0
        self._scores = [Variable(full(shape, _NO_SCORE)) for _ in range(levels)]
        self._blocks = [Variable(full(shape, 0)) for _ in range(levels)]
        self.state = [*top.state, *self._scores, *self._blocks]

    def add(self, importance: Expr, first_block: Expr) -> None:
        """Tiles come in order, from block 0 or 1 on."""
        scores, blocks = self._free_scores(importance, first_block), iota(self._shape, 1) + first_block
        for held, owners in zip(self._scores, self._blocks, strict=True):
            wins, old_scores, old_blocks = scores > held, held.snapshot(), owners.snapshot()
            held.set(maximum(scores, old_scores))
            owners.set(where(wins, blocks, old_blocks))
            scores, blocks = minimum(scores, old_scores), where(wins, old_blocks, blocks)
            # Left to sink below the branch, these would hold a predicate for every element.
            schedule_barrier(blocks.bitcast(importance.element), owners.bitcast(importance.element))
        with when(first_block >= len(self._scores) * self._shape[1], carry=self._top.state):
            self._top.insert(scores, blocks, self._floor() if self._scores else 0)

    def drain(self) -> None:
        if self._scores:
            with loop(0, len(self._scores), carry=self.state):
                self._top.insert(self._scores[0].snapshot(), self._blocks[0].snapshot())
                for upper, lower in (*pairwise(self._scores), *pairwise(self._blocks)):
                    upper.set(lower)

    def _free_scores(self, importance: Expr, first_block: Expr) -> Expr:
        """Only the first and the last tiles can have blocks that are forced, or out of a row's sight."""
        top, columns = self._top, iota(self._shape, 1)
        scores = Variable(minimum(importance, _TOP_IMPORTANCE).bitcast(integer(32)))
        with when((first_block == 0) | (first_block + self._shape[1] > top.free_for_all), carry=[scores]):
            scores.set(where(columns > -first_block, scores, _NO_SCORE))
            scores.set(where(columns < top.own - 1 - first_block, scores, _NO_SCORE))
        return scores.snapshot()

    def _floor(self) -> Expr:
        """A score that is reached in each of as many sets of columns as there are slots.

        Neighbouring blocks are often good together, and so go to different sets.
        """
        (rows, columns), sets = self._shape, next_power_of_two(self._top.free)
        bests = reduce(reshape(transpose(self._scores[0]), (columns // sets, sets * rows)), "max", axis=0)
        return maximum(transpose(reduce(reshape(bests, (sets, rows)), "min", axis=0)), 0)
