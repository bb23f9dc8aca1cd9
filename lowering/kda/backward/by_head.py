"""A chunk's gradients under the gated delta rule's one gate for each head. Tiles have a channel in each row.

The triangles hold the decays, so four products take all the pairs. As in `pairs.py`, what a pair adds to one token's dG
and takes from another's is formed from the same rounded operands, and the pairs i = j are kept out of it.
"""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext

from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import LOG2_E, Expr, Variable, lift, when, where
from trilith.language.tiles import (
    Shared,
    fold,
    full,
    iota,
    part,
    reduce,
    rematerialize,
)
from trilith.lowering.kda.backward import transforms
from trilith.lowering.kda.backward.chunk import Chunk, sum_from_the_end
from trilith.lowering.kda.backward.pairs import NOTHING, Sides, Triangles
from trilith.lowering.kda.backward.place import columns, turned
from trilith.lowering.kda.backward.through_states import ThroughStates
from trilith.lowering.kda.head_decays import FLOOR, HeadDecays
from trilith.lowering.kda.inputs import Gates
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit
from trilith.lowering.products import WARP_ROWS


class ByHead(Chunk):
    def write(self, units: dict[str, Unit], undecayed: Expr | None, sums: list[Variable], is_last: Expr | None) -> None:
        """`sums` has dq and dk of the value heads before this one, if they share keys. The last head stores them."""
        op, place = self._op, self._place
        rematerialize()
        gates, raw = Gates(place.kernel, op, place.head), place.scalars(op.g, CHUNK).load((1, CHUNK))
        strengths, decays = self._strengths(), HeadDecays.of(gates, raw, place.stop - place.first, undecayed)
        raw_gates, d_logs = shared(raw), shared(full((1, CHUNK), 0.0))
        states = ThroughStates(op, self._schedule, self._reader, strengths, self._results["v"], units, decays)
        with columns(op.q.type.shape[3], self._channels) as column, ExitStack() as held:
            rematerialize()
            sides, kept = states.channels(self._number, column)
            rematerialize()
            rows = self._reader.hold("qk", column, (CHUNK, self._channels), held)
            norms = {name: self._normalize(name, rows[name]) for name in "qk" if op.normalize}
            triangles, d_strengths = states.tokens.triangles, states.tokens.d_strengths
            dq, dk, dg, db = self._through_pairs(rows["q"].T, rows["k"].T, strengths, decays, triangles, sides, kept)
            for total, more in ((d_logs, dg), (d_strengths, db)):
                total.store(total.load() + triangles.unit * reduce(more, "sum", 0))
            found = [triangles.unit * each for each in (dq, dk)]
            for total, more in zip(sums, found, strict=False):
                total.set(total + more)
            with nullcontext() if is_last is None else when(is_last):
                self._store_keys(sums or found, column, rows, norms)
        self._store_d_beta(d_strengths.load(), strengths)
        self._store_dg(sum_from_the_end(d_logs.load()), gates, raw_gates.load())

    def _through_pairs(
        self,
        q: Shared,
        k: Shared,
        strengths: Shared,
        decays: HeadDecays,
        triangles: Triangles,
        sides: Sides,
        kept: Expr,
    ) -> tuple[Expr, Expr, Expr, Expr]:
        """dq and dk, and each warp's share of the gradients of G and of beta. All are in the unit of the triangles."""
        multiply, d_scores, d_overlaps = self._schedule.multiply, triangles.d_scores, triangles.d_overlaps
        assert d_scores.diagonal is not None
        # The last token's write does not decay: its two terms would only cancel, and leave their rounding behind.
        decaying, keys = iota((1, CHUNK), 1) < self._place.stop - self._place.first - 1, k.load().to(f32())
        written = sides.keys * decays.to_end.load()
        d_last = kept * decays.whole() + reduce(where(decaying, written * keys, 0.0), "sum")
        readers = (keys * strengths.load()).to(k.element)
        products = (
            multiply(k, d_scores.below.T, sides.queries * decays.from_start.load()),
            multiply(k, d_overlaps.below.T, sides.readers * decays.from_start.load()),
            multiply(readers, d_overlaps.below, multiply(q, d_scores.below, written)),
        )
        dq, d_read, dk = (each.wait() for each in products)
        rematerialize()
        queries, keys, own = q.load().to(f32()), k.load().to(f32()), d_scores.diagonal.load()
        dg = fold(queries * dq + readers.to(f32()) * d_read - where(decaying, keys * dk, 0.0), WARP_ROWS)
        dg += where(iota((1, CHUNK), 1) == CHUNK - 1, fold(d_last, WARP_ROWS), NOTHING)
        return dq + keys * own, dk + queries * own + d_read * strengths.load(), dg, fold(d_read * keys, WARP_ROWS)

    def _store_keys(
        self, gradients: Sequence[Expr], column: Expr, rows: dict[str, Shared], norms: dict[str, Shared]
    ) -> None:
        for row in range(0, CHUNK, self._side):
            rematerialize()
            blocks = turned([part(each, (0, row), self._schedule.pairs.shape) for each in gradients])
            for name, block in zip("qk", blocks, strict=True):
                self._store_block(name, block, row, column, rows, norms, Unit())

    def _store_dg(self, dg: Expr, gates: Gates, raw: Expr) -> None:
        """A gate that leaves nothing has no gradient, though the running sum gives it the rounding of the others."""
        is_real = iota((1, CHUNK), 1) < self._place.stop - self._place.first
        dg = where(is_real & ~(gates.log_decays(raw, 0, LOG2_E) < FLOOR), dg, 0.0)
        if self._op.gate_form != "given":
            dg, terms = transforms.through_gate(dg, gates.biased(raw, 0), gates, Unit())
            names = transforms.gate_parameters(self._op)
            self.store_shares({name: reduce(terms[name], "sum") for name in names}, lift(0))
        self._place.scalars(self._results["g"], CHUNK).store(dg.to(raw.element))
