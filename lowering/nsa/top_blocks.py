"""The best blocks of each row, kept up to date as tiles of scores go by."""

from trilith.dialect.arithmetic import Expr, Operand, Variable, clamp, loop, maximum, minimum, where
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.nsa import FORCED_BLOCKS
from trilith.dialect.scalars import integer
from trilith.dialect.tile.builder import full, iota, reduce

_NO_SCORE = -1
_NO_BLOCK = 2**31 - 1


class TopBlocks:
    """A ranked list whose first slots are left for the forced blocks. A loop over scores must carry `state`.

    Scores are never negative, so their bits rank as integers do, and a NaN cannot derail the search.
    """

    def __init__(self, rows: int, slots: int, own_block: Expr) -> None:
        self._shape, self._slots, self._own = (rows, next_power_of_two(slots)), slots, own_block
        self._scores, self._blocks = Variable(full(self._shape, _NO_SCORE)), Variable(full(self._shape, _NO_BLOCK))
        self.state = [self._scores, self._blocks]

    def add(self, importance: Expr, first_block: Expr) -> None:
        """Merges in the blocks from `first_block` on, which is at least 1."""
        columns = iota((importance.shape[0], importance.shape[1]), 1)
        bits = clamp(importance.bitcast(integer(32)), 0, _NO_BLOCK)
        fresh = Variable(where(columns < self._own - 1 - first_block, bits, _NO_SCORE))
        kept, kept_blocks = Variable(self._scores), self._blocks.snapshot()
        with loop(FORCED_BLOCKS, self._slots, carry=[fresh, kept, *self.state]) as slot:
            best = maximum(reduce(fresh, "max"), reduce(kept, "max"))
            column = reduce(where(fresh == best, columns, importance.shape[1]), "min")
            block = minimum(reduce(where(kept == best, kept_blocks, _NO_BLOCK), "min"), first_block + column)
            fresh.set(where(columns == block - first_block, _NO_SCORE, fresh))
            kept.set(where(kept_blocks == block, _NO_SCORE, kept))
            self._scores.set(where(iota(self._shape, 1) == slot, best, self._scores))
            self._blocks.set(where(iota(self._shape, 1) == slot, block, self._blocks))

    def ascending(self, count: Operand) -> Expr:
        """The first `count` of the ranked list, sorted, and then -1."""
        slots, own = iota(self._shape, 1), self._own
        forced = where(slots <= own, where(slots == 0, own, where(slots == 1, 0, own - 1)), _NO_BLOCK)
        ranked = where(slots < FORCED_BLOCKS, forced, where(self._scores == _NO_SCORE, _NO_BLOCK, self._blocks))
        left, ordered = Variable(where(slots < count, ranked, _NO_BLOCK)), Variable(full(self._shape, -1))
        with loop(0, self._slots, carry=[left, ordered]) as slot:
            least = reduce(left, "min")
            ordered.set(where((slots == slot) & (least != _NO_BLOCK), least, ordered))
            left.set(where(left == least, _NO_BLOCK, left))
        return ordered.snapshot()
