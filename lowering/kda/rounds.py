"""A chunk's decayed keys and queries, and their products, for any gate: a round of products for each width."""

from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import log2
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Operand, Variable, lift, loop, when, where
from trilith.language.tiles import Shared, full, rematerialize
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.decay import SQUARE, Decays, columns_before, middle, row_numbers
from trilith.lowering.kda.inputs import squares
from trilith.lowering.kda.schedules import PrepareSchedule
from trilith.lowering.kda.staging import in_rows, shared
from trilith.lowering.kda.triangles import below_diagonal


def by_rounds(channels: Channels) -> tuple[Expr, Expr]:
    element, decays = channels.element, Decays.of(channels)
    channels.store_decays(decays.whole())
    raw = channels.rings["q"].take()
    q = _scaled(channels, "q", raw, channels.query_scale(lambda: squares(raw)))
    k = _scaled(channels, "k", channels.rings["k"].take(), 1)
    from_start, keys = in_rows(decays.factors(0).to(element)), k.load()
    channels.store("queries", q.load() * from_start)
    channels.store("read_keys", keys * from_start)
    rematerialize()  # here and below, or the addresses and masks of all the steps would be held at once
    channels.store("write_keys", keys * in_rows(decays.factors(channels.tokens).to(element)))
    rematerialize()
    pairs = _Pairs(channels.schedule, q, k, decays)
    rematerialize()
    return below_diagonal(pairs.scores.to(pairs.overlaps.element), inclusive=True), below_diagonal(pairs.overlaps)


def _scaled(channels: Channels, name: str, x: Expr, scale: Operand) -> Shared:
    return shared((x.to(f32()) * (channels.factors(name, x) * scale)).to(x.element))


class _Pairs:
    """The decayed products of queries with keys, and of keys with keys, over some channels.

    Widths go from the narrowest up, and each overwrites the pairs that lie further apart than those before it reach.
    What ends up above the diagonal, and on that of `overlaps`, means nothing.
    """

    def __init__(self, schedule: PrepareSchedule, q: Shared, k: Shared, decays: Decays) -> None:
        multiply = schedule.multiply
        self._multiply, self._q, self._k, self._decays = multiply, q, k, decays
        # Rounding the scores early, and taking one product at a time, leave registers for a third workgroup.
        self.scores, self.overlaps = Variable(multiply(q, k.T).wait().to(q.element)), Variable(full(SQUARE, 0.0))
        with loop(0, log2(CHUNK), carry=[self.scores, self.overlaps]) as power:
            if schedule.holds_operands and q.shape[1] > CHUNK:
                rematerialize()  # or the addresses of all the operands' fragments would be held through the loop
            width = lift(1) << power
            with when(width < decays.tokens, carry=[self.scores, self.overlaps]):
                self._across_middles(width)

    def _across_middles(self, width: Expr) -> None:
        factors = self._decays.factors(middle(width)).to(self._k.element)
        keys, apart = shared(self._k.load() * factors), columns_before(row_numbers() & -width)
        for total, rows in ((self.scores, self._q.load() * factors), (self.overlaps, keys)):
            product = self._multiply(rows, keys.T).wait()
            total.set(where(apart, product, total.to(product.element)).to(total.element))
