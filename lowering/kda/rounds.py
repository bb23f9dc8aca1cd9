"""A chunk's decayed keys and queries, and their products, for any gate: a round of products for each width."""

from trilith.dialect import kda
from trilith.dialect.arithmetic import Expr, Variable, exp2, lift, loop, when, where
from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import log2
from trilith.dialect.tile.builder import Multiplier, Shared, afresh, full
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.decay import SQUARE, Decays, columns_before, middle, most_bits, row_numbers
from trilith.lowering.kda.staging import in_rows, shared
from trilith.lowering.kda.triangles import below_diagonal

_RANGE = 112  # the bits of bf16's range that decay may take, beside operands of unknown size


def _block_within_range(op: kda.Prepare) -> tuple[int, float]:
    """The most rows across which a factor may undo the decay, and the most bits that they decay by."""
    bits = most_bits(op)
    rows = max((2**power for power in range(1, log2(CHUNK) + 1) if (2**power - 1) * bits <= _RANGE), default=1)
    return rows, (rows - 1) * bits


def by_rounds(channels: Channels) -> tuple[Expr, Expr]:
    op, element, rings = channels.op, channels.element, channels.fetch()
    decays = Decays.of(channels.multiply, channels.gates, channels.raw_gates(), channels.column, channels.tokens)
    channels.store_decays(decays.whole())
    q, k = (
        shared(channels.scaled(name, ring.take(), scale).to(element))
        for name, ring, scale in zip("qk", rings, (op.scale, 1.0), strict=True)
    )
    from_start, keys = in_rows(decays.factors(0).to(element)), k.load()
    channels.store("queries", q.load() * from_start)
    channels.store("read_keys", keys * from_start)
    afresh()  # here and below, or the addresses and masks of all the steps would be held at once
    channels.store("write_keys", keys * in_rows(decays.factors(channels.tokens).to(element)))
    afresh()
    pairs = _Pairs(op, channels.multiply, q, k, decays)
    afresh()
    return below_diagonal(pairs.scores.to(pairs.overlaps.element), inclusive=True), pairs.overlaps


class _Pairs:
    """The decayed products of queries with keys, and of keys with keys, over some channels.

    Widths go from the narrowest up, and each overwrites the pairs that lie further apart than those before it reach.
    What ends up above the diagonal, and on that of `overlaps`, means nothing.
    """

    def __init__(self, op: kda.Prepare, multiply: Multiplier, q: Shared, k: Shared, decays: Decays) -> None:
        self._multiply, self._q, self._k, self._decays = multiply, q, k, decays
        block, bits = _block_within_range(op)
        scores, overlaps = (
            self._within_blocks(block, bits) if block > 1 else (multiply(q, k.T).wait(), full(SQUARE, 0.0))
        )
        # Rounding the scores early, and taking one product at a time, leave registers for a third workgroup.
        self.scores, self.overlaps = Variable(scores.to(q.element)), Variable(overlaps)
        with loop(log2(block), log2(CHUNK), carry=[self.scores, self.overlaps]) as power:
            if multiply.instruction != "wgmma" and q.shape[1] > CHUNK:
                afresh()  # or the addresses of all the operands' fragments would be held through the loop
            width = lift(1) << power
            with when(width < decays.tokens, carry=[self.scores, self.overlaps]):
                self._across_middles(width)

    def _within_blocks(self, block: int, bits: float) -> tuple[Expr, Expr]:
        """Decays are taken from a block's first row, so no row depends on a later one, and centred in bf16's range."""
        centre = float(round(bits / 2))  # Whole, or every factor of a slow gate would carry the same rounding error.
        exponents, keys = self._decays.exponents((row_numbers() & -block) + 1) + centre, self._k.load()
        undone = shared(keys * exp2(-exponents).to(keys.element))
        factors = exp2(exponents).to(keys.element)
        overlaps = self._multiply(keys * factors, undone.T).wait()
        return self._multiply(self._q.load() * factors, undone.T).wait(), overlaps

    def _across_middles(self, width: Expr) -> None:
        factors = self._decays.factors(middle(width)).to(self._k.element)
        keys, apart = shared(self._k.load() * factors), columns_before(row_numbers() & -width)
        for total, rows in ((self.scores, self._q.load() * factors), (self.overlaps, keys)):
            product = self._multiply(rows, keys.T).wait()
            total.set(where(apart, product, total.to(product.element)).to(total.element))
