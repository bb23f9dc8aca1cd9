"""A chunk's gradients under the gated delta rule's one gate for each head. Tiles have a channel in each row.

The triangles hold the decays, so four products take all the pairs. As in `pairs.py`, what a pair adds to one token's dG
and takes from another's is formed from the same rounded operands, and the pairs i = j are kept out of it.
"""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import LOG2_E, Expr, Variable, lift, when, where
from trilith.language.tiles import (
    Shared,
    concat,
    fold,
    full,
    iota,
    part,
    reduce,
    rematerialize,
    schedule_barrier,
)
from trilith.lowering.kda.backward import transforms
from trilith.lowering.kda.backward.chunk import Chunk, sum_from_the_end
from trilith.lowering.kda.backward.pairs import NOTHING, Sides, over_channels
from trilith.lowering.kda.backward.place import columns, turned
from trilith.lowering.kda.backward.schedules import InputsSchedule
from trilith.lowering.kda.backward.through_states import ThroughStates
from trilith.lowering.kda.backward.triangles import Triangles
from trilith.lowering.kda.head_decays import FLOOR, HeadDecays
from trilith.lowering.kda.inputs import Gates
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit
from trilith.lowering.products import WARP_ROWS


class ByHead(Chunk):
    def write(self, units: dict[str, Unit], undecayed: Expr | None, sums: list[Variable], is_last: Expr | None) -> None:
        """If value heads share keys, `sums` has each block's dq and dk so far, and the last head stores them."""
        op, place = self._op, self._place
        rematerialize()
        gates = transforms.LoadedGates.of(Gates(place.kernel, op, place.head), lift(0), CHUNK)
        raw = self._reader.scalars("g")
        strengths, decays = self._strengths(), HeadDecays.of(gates, raw, self._tokens, undecayed)
        raw_gates, d_logs = shared(raw), shared(full((1, CHUNK), 0.0))
        between = shared(decays.between())  # now, while there are registers for it
        states = ThroughStates(op, self._schedule, self._reader, strengths, self._results.get("v"), units, between)
        with columns(op.q.type.shape[3], self._channels) as column, ExitStack() as held:
            rematerialize()
            sides, kept = states.channels(self._number, column)
            from_start, to_end = decays.from_start.load(), decays.to_end.load()
            sides = Sides(sides.queries * from_start, sides.readers * from_start, sides.keys * to_end)
            schedule_barrier(sides.queries, sides.readers, sides.keys)
            rematerialize()
            rows = self._reader.hold("qk", column, (CHUNK, self._channels), held)
            norms = {name: self._normalize(name, rows[name]) for name in "qk" if op.normalize}
            betas = strengths if op.beta_form == "given" else None
            pairs = _Pairs(self._schedule, rows["q"].T, rows["k"].T, betas, states.tokens.triangles, self._tokens)
            found = pairs.gradients(sides, kept * decays.whole(), sums)
            for total, shares in ((d_logs, found.dg), (states.tokens.d_strengths, found.db)):
                if shares:
                    total.store(total.load() + states.tokens.triangles.unit * over_channels(shares))
            with nullcontext() if is_last is None else when(is_last):
                staged = self._staged
                count = self._rows_at_a_time(staged, staged) // self._side
                for number in range(0, len(found.dq), count):
                    rematerialize()
                    blocks = [concat(each[number : number + count]).to(staged) for each in (found.dq, found.dk)]
                    for name, block in zip("qk", turned(blocks), strict=True):
                        self._store_block(name, block, number * self._side, column, rows, norms, Unit())
        self._store_d_beta(states.tokens.d_strengths.load(), strengths)
        self._store_dg(sum_from_the_end(d_logs.load()), gates, raw_gates.load())

    @property
    def _tokens(self) -> Expr:
        return self._place.stop - self._place.first

    def _store_dg(self, dg: Expr, gates: Gates, raw: Expr) -> None:
        """A gate that leaves nothing has no gradient, though the running sum gives it the rounding of the others."""
        is_real = iota((1, CHUNK), 1) < self._tokens
        dg = where(is_real & ~(gates.log_decays(raw, 0, LOG2_E) < FLOOR), dg, 0.0)
        if self._op.gate_form != "given":
            dg, terms = transforms.through_gate(dg, gates.biased(raw, 0), gates, Unit())
            names = transforms.gate_parameters(self._op)
            self.store_shares({name: reduce(terms[name], "sum") for name in names}, lift(0))
        self._place.scalars(self._results["g"], CHUNK).store(dg.to(raw.element))


class _Blocks(NamedTuple):
    """By block of tokens. `dg`, and `db` for a given beta, have a row for each warp and are in the triangles' unit."""

    dq: list[Expr]
    dk: list[Expr]
    dg: list[Expr]
    db: list[Expr]


@dataclass(frozen=True)
class _Pairs:
    schedule: InputsSchedule
    q: Shared
    k: Shared
    strengths: Shared | None  # unless the overlaps' gradient and the readers' have that factor
    triangles: Triangles
    tokens: Expr

    def gradients(self, sides: Sides, kept: Expr, sums: list[Variable]) -> _Blocks:
        """`sides` and `kept` are what the states give, after their decays."""
        multiply, d_scores, d_overlaps = self.schedule.multiply, self.triangles.d_scores, self.triangles.d_overlaps
        keys = self.k.load()
        products = multiply(keys, d_scores.below.T, sides.queries), multiply(keys, d_overlaps.below.T, sides.readers)
        d_last = fold(kept + reduce(self._decaying(sides.keys * keys.to(f32()), 0), "sum"), WARP_ROWS)
        whole = [each.wait() for each in products]
        schedule_barrier(d_last)
        rematerialize()
        readers = self.k.load()
        if self.strengths:
            readers = (readers.to(f32()) * self.strengths.load()).to(keys.element)
        whole.append(multiply(readers, d_overlaps.below, multiply(self.q.load(), d_scores.below, sides.keys)).wait())
        shape, found = self.schedule.pairs.shape, _Blocks([], [], [], [])
        for number, first in enumerate(range(0, CHUNK, shape[1])):
            rematerialize()
            dq, dk, *shares = self._block(first, *(part(each, (0, first), shape) for each in whole))
            for total, more in zip(sums[2 * number :], (dq, dk), strict=False):
                total.set(total + more)
            block = *(sums[2 * number : 2 * number + 2] or (dq, dk)), *shares
            schedule_barrier(*block)
            for blocks, tile in zip(found, block, strict=False):
                blocks.append(tile)
        found.dg[-1] += where(iota((1, shape[1]), 1) == shape[1] - 1, d_last, NOTHING)
        return found

    def _block(self, first: int, dq: Expr, d_read: Expr, dk: Expr) -> list[Expr]:
        assert self.triangles.d_scores.diagonal is not None
        shape, unit = self.schedule.pairs.shape, self.triangles.unit
        q, k = (each.part((0, first), shape).to(f32()) for each in (self.q, self.k))
        place = (0, first), (1, shape[1])
        readers, weighted, db, own = k, d_read, [], self.triangles.d_scores.diagonal.part(*place)
        if self.strengths:
            beta = self.strengths.part(*place)
            readers, weighted = (k * beta).to(self.k.element).to(f32()), beta * d_read
            db = [fold(k * d_read, WARP_ROWS)]
        dg = q * dq + readers * d_read - self._decaying(k * dk, first)
        return [unit * (dq + k * own), unit * (dk + q * own + weighted), fold(dg, WARP_ROWS), *db]

    def _decaying(self, terms: Expr, first: int) -> Expr:
        """The last token's write does not decay: its two terms would only cancel, and leave their rounding behind."""
        return where(iota((1, terms.shape[1]), 1) + first < self.tokens - 1, terms, 0.0)
