"""The gradients that flow through pairs of tokens within one chunk.

Tiles have a channel in each row and a token in each column. A warp thus owns 16 channels of every token, needs nothing
from other warps, and cuts the chunk into blocks of tokens by naming registers.

The decay from token j to token i is split at a reference c, as 2^(G[i] - c) * 2^(c - G[j]), so that each half scales
one operand of a product. With c between the two tokens neither half exceeds 1, whatever the gates.

A pair adds one number to dG[i] and takes it from dG[j], and the running sum that follows relies on these to cancel.
So both are formed from the same rounded operands, and the pairs i = j are kept out of dG.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from trilith.dialect.arithmetic import Expr, Variable, exp2, lift, loop, maximum, when, where
from trilith.dialect.kda.base import f32
from trilith.dialect.layout import bits_of
from trilith.dialect.mlir import ir
from trilith.dialect.tile.builder import Multiplier, Shared, afresh, concat, fold, full, iota, keep, pick, reduce
from trilith.lowering.products import WARP_ROWS

NOTHING = -0.0  # Adding this zero costs no instruction, since it changes no bit.
_SAFE_RUN = 16  # tokens that can share a reference, if no log decay is below -5
_SAFE_SHIFT = 54.0  # half of the 108 powers of two that such a run can lose, which keeps both factors well in range


@dataclass(frozen=True)
class PairSchedule:
    multiply: Multiplier
    element: ir.Type  # of the products' operands
    channels: int  # taken at a time
    block: int  # tokens
    bounded: bool  # whether the gates, and the range of `element`, allow one reference for a whole run

    @property
    def warps(self) -> int:
        return self.channels // WARP_ROWS

    @property
    def shape(self) -> tuple[int, int]:
        return self.channels, self.block


@dataclass(frozen=True)
class Tokens:
    """A chunk's tokens in f32, by block number. Those that only pad it have q = k = 0 and do not decay."""

    q: Callable[[int], Expr]
    k: Callable[[int], Expr]
    beta: Callable[[int], Expr]  # one row
    gates: Sequence[Expr]  # G in base 2, summed from the start of each block, which keeps its rounding small

    def total(self, number: int) -> Expr:
        """The block's last G, in every column."""
        block = self.gates[number].shape[1]
        return pick(self.gates[number], block, block - 1)


@dataclass
class Sums:
    """The gradients of one block. `dg` is that of G in natural-log units."""

    dq: Expr
    dk: Expr
    dg: Expr
    db: Expr  # a row for each warp

    @classmethod
    def zeros(cls, schedule: PairSchedule) -> "Sums":
        zeros = full(schedule.shape, NOTHING)
        return cls(zeros, zeros, zeros, full((schedule.warps, schedule.block), NOTHING))


def over_channels(shares: Sequence[Expr]) -> Expr:
    """The `db` of every block, as one row."""
    return reduce(concat(shares), "sum", 0)


def lower_triangle(matrix: Expr, element: ir.Type, strict: bool = False) -> Expr:
    size = matrix.shape[0], matrix.shape[1]
    return where(iota(size, 1) < iota(size, 0) + int(not strict), matrix, 0.0).to(element)


Mask = Callable[[Expr, Expr], Expr]  # symmetric in two tokens' places within their block


@dataclass(frozen=True)
class Pairs:
    """`d_scores` and `d_overlaps` are lower triangles, with a row for each later token."""

    schedule: PairSchedule
    tokens: Tokens
    d_scores: Shared
    d_overlaps: Shared
    sums: Sequence[Sums]

    def add(self) -> Iterator[tuple[int, Sums]]:
        """Adds every pair to `sums`, and gives each block as soon as it is complete: the last one first."""
        for number in reversed(range(len(self.sums))):
            afresh()
            own = self.sums[number]
            d_read = self._within_runs(number) if self.schedule.bounded else self._level_by_level(number)
            if number:
                d_read += self._meet(number, exp2(self.tokens.gates[number]), self._earlier_blocks(number))
            own.dk += d_read * self.tokens.beta(number)
            own.db += fold(d_read * self.tokens.k(number), WARP_ROWS)
            keep(own.dk, own.db)
            afresh()
            yield number, own

    def _earlier_blocks(self, number: int) -> Iterator[tuple[int, Expr]]:
        """Each with the decay from its tokens to the start of block `number`."""
        reference = full(self.schedule.shape, NOTHING)
        for earlier in reversed(range(number)):
            reference += self.tokens.total(earlier)
            yield earlier, exp2(reference - self.tokens.gates[earlier])

    def _within_runs(self, number: int) -> Expr:
        """The pairs within a block, for safe gates. One reference serves a whole run, though one factor then grows."""
        gates = self.tokens.gates[number]
        d_read = self._meet(number, None, [(number, None)], lambda i, j: i == j)
        exponent = gates - (pick(gates, _SAFE_RUN, 0) - _SAFE_SHIFT)
        keys = [(number, exp2(exponent * -1.0))]
        d_read += self._meet(number, exp2(exponent), keys, lambda i, j: ((i ^ j) < _SAFE_RUN) & (i != j))
        for width in bits_of(self.schedule.block - _SAFE_RUN):
            d_read += self._level(number, lift(width), pick(gates, 2 * width, width - 1))
        return d_read

    def _level_by_level(self, number: int) -> Expr:
        """The pairs within a block, for any gate. The levels have the widths 0, 1, 2, 4 and so on."""
        gates, own, widths = self.tokens.gates[number], self.sums[number], bits_of(self.schedule.block - 1)
        dq, dk, dg, d_read = (Variable(each) for each in (own.dq, own.dk, own.dg, full(self.schedule.shape, 0.0)))
        with loop(0, len(widths) + 1, carry=[dq, dk, dg, d_read]) as level:
            width, reference = (lift(1) << level) >> 1, Variable(gates)
            for each in widths:
                with when(width == each, carry=[reference]):
                    reference.set(pick(gates, 2 * each, each - 1))
            own.dq, own.dk, own.dg = dq, dk, dg
            d_read.set(d_read + self._level(number, width, reference))
            dq.set(own.dq)
            dk.set(own.dk)
            dg.set(where(width == 0, dg, own.dg))
        own.dq, own.dk, own.dg = dq, dk, dg
        return d_read

    def _level(self, number: int, width: Expr, reference: Expr) -> Expr:
        """In each run of twice `width` tokens, the later half meets the earlier. At width 0 a token meets itself."""
        sign = where((iota((1, self.schedule.block), 1) & width) == 0, -1.0, 1.0)
        decay, stop = exp2((self.tokens.gates[number] - reference) * sign), maximum(2 * width, 1)
        return self._meet(number, decay, [(number, decay)], lambda i, j: ((i ^ j) >= width) & ((i ^ j) < stop))

    def _meet(
        self,
        number: int,
        query_decay: Expr | None,
        earlier: Iterable[tuple[int, Expr | None]],
        mask: Mask | None = None,
    ) -> Expr:
        """Block `number` meets the `earlier` ones across one reference. Gives the gradient of its beta * k."""
        tokens, own, multiply, element = self.tokens, self.sums[number], self.schedule.multiply, self.schedule.element
        queries = _decayed(tokens.q(number), query_decay).to(element)
        readers = _decayed(tokens.k(number) * tokens.beta(number), query_decay).to(element)
        d_queries = d_readers = full(self.schedule.shape, 0.0)
        for other, key_decay in earlier:
            keys = _decayed(tokens.k(other), key_decay).to(element)
            d_queries = multiply(keys, self._block(self.d_scores.T, other, number, mask), d_queries).wait()
            d_readers = multiply(keys, self._block(self.d_overlaps.T, other, number, mask), d_readers).wait()
            d_keys = multiply(queries, self._block(self.d_scores, number, other, mask)).wait()
            d_keys = multiply(readers, self._block(self.d_overlaps, number, other, mask), d_keys).wait()
            self.sums[other].dk += _decayed(d_keys, key_decay)
            if key_decay is not None:
                self.sums[other].dg -= d_keys * keys.to(f32())
            keep(self.sums[other].dk, self.sums[other].dg)
        own.dq += _decayed(d_queries, query_decay)
        if query_decay is not None:
            own.dg = own.dg + d_queries * queries.to(f32()) + d_readers * readers.to(f32())
        keep(own.dq, own.dg)
        return _decayed(d_readers, query_decay)

    def _block(self, matrix: Shared, row: int, column: int, mask: Mask | None) -> Expr:
        side = self.schedule.block
        block = matrix.part((row * side, column * side), (side, side))
        if mask is None:
            return block
        # A product masks two halves at once. What lay above the diagonal, and may not be finite, is zero already.
        kept = mask(iota((side, side), 0), iota((side, side), 1))
        return block * where(kept, 1.0, 0.0).to(block.element)


def _decayed(tile: Expr, decay: Expr | None) -> Expr:
    return tile if decay is None else tile * decay
