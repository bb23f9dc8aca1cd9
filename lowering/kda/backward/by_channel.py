"""A chunk's gradients under a gate for each channel. Tiles have a channel in each row, as `pairs.py` explains."""

from contextlib import ExitStack
from functools import partial

from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import element_bytes, f32
from trilith.language.arithmetic import LOG2_E, Expr, where
from trilith.language.tiles import (
    Shared,
    full,
    iota,
    part,
    pick,
    reduce,
    rematerialize,
    running_sum,
    schedule_barrier,
    transpose,
)
from trilith.lowering.kda.backward import transforms
from trilith.lowering.kda.backward.chunk import Chunk, sum_from_the_end
from trilith.lowering.kda.backward.pairs import NOTHING, Ends, Pairs, Tokens, over_channels
from trilith.lowering.kda.backward.place import columns, turned
from trilith.lowering.kda.backward.through_states import ThroughStates, TokenSums
from trilith.lowering.kda.inputs import Gates
from trilith.lowering.kda.units import Unit

# A decay of 2^-64 leaves as little as any stronger one, and a sum of such gates still resolves the weak ones after it.
_FLOOR = -64.0


class ByChannel(Chunk):
    def write(self, units: dict[str, Unit], undecayed_rows: Expr | None) -> None:
        op, place, self._undecayed_rows = self._op, self._place, undecayed_rows
        rematerialize()
        strengths = self._strengths()
        states = ThroughStates(op, self._schedule, self._reader, strengths, self._results["v"], units)
        with columns(op.q.type.shape[3], self._channels) as column, ExitStack() as held:
            rematerialize()
            gates = transforms.LoadedGates.of(Gates(place.kernel, op, place.head), column, self._channels)
            ends = Ends(*states.channels(self._number, column), lambda number: self._before(number, place.stop - 1))
            share = self._write_channels(column, gates, states.tokens, ends, strengths, held)
            states.tokens.d_strengths.store(states.tokens.d_strengths.load() + share)
        self._store_d_beta(states.tokens.d_strengths.load(), strengths)

    def _write_channels(
        self, column: Expr, gates: Gates, sums: TokenSums, ends: Ends, strengths: Shared, held: ExitStack
    ) -> Expr:
        """Gives these channels' part of beta's gradient."""
        op, pairs, side = self._op, self._schedule.pairs, self._side
        rematerialize()
        has_room = "g" in self._depths or all(element_bytes(each.type) <= 2 for each in (op.q, op.g))
        rows = self._reader.hold("qkg" if has_room else "qk", column, (CHUNK, self._channels), held)
        norms = {name: self._normalize(name, rows[name]) for name in "qk" if op.normalize}
        raw_gates = partial(self._raw_gates, rows.get("g"), column)
        tokens = Tokens(
            lambda number: rows["q"].T.part((0, number * side), pairs.shape).to(f32()),
            lambda number: rows["k"].T.part((0, number * side), pairs.shape).to(f32()),
            lambda number: strengths.part((0, number * side), (1, side)),
            [self._summed(each, gates.log_decays(raw_gates(each), column, LOG2_E)) for each in range(CHUNK // side)],
            op.normalize,
        )
        rematerialize()
        all_pairs = Pairs(pairs, tokens, sums.triangles, ends)
        later, db = all_pairs.forwards(), list[Expr]()
        shares = dict.fromkeys(transforms.gate_parameters(op), full((self._channels, side // 2), NOTHING))
        for number, found in all_pairs.backwards():
            db.insert(0, found.db)
            dg, row = sum_from_the_end(found.dg) + later, number * side
            later = pick(dg, side, 0)
            unit = sums.triangles.unit  # It joins other factors where it can, which keeps the code within the cache.
            if op.gate_form == "given":
                dg = unit * dg
            else:
                dg = where(self._before(number, self._place.stop), dg, 0.0)
                x = transpose(gates.biased(raw_gates(number), column))
                dg, terms = transforms.through_gate(dg, x, gates, unit)
                shares = {name: share + _halves_summed(terms[name]) for name, share in shares.items()}
                schedule_barrier(*shares.values())
            for name, tile in zip("qkg", turned([found.dq, found.dk, dg.to(op.g.type.element_type)]), strict=True):
                self._store_block(name, tile, row, column, rows, norms, Unit() if name == "g" else unit)
        self.store_shares({name: reduce(share, "sum") for name, share in shares.items()}, column)
        return sums.triangles.unit * over_channels(db)

    def _raw_gates(self, copy: Shared | None, column: Expr, number: int) -> Expr:
        """Of one block, with a token in each row. With no room for a copy, they are read from their buffer twice."""
        row, shape = number * self._side, (self._side, self._channels)
        return self._reader.load("g", column, shape, row) if copy is None else copy.part((row, 0), shape)

    def _summed(self, number: int, log_decays: Expr) -> Expr:
        gates = transpose(log_decays)
        if not self._op.has_safe_gate:
            gates = where(gates < _FLOOR, _FLOOR, gates)
        if number == 0 and self._undecayed_rows is not None:
            gates = where(iota((1, self._side), 1) < self._undecayed_rows, 0.0, gates)
        return running_sum(where(self._before(number, self._place.stop), gates, 0.0))

    def _before(self, number: int, row: Expr) -> Expr:
        return iota((1, self._side), 1) + number * self._side < row - self._place.first


def _halves_summed(tile: Expr) -> Expr:
    """The left one and the right one, which each thread holds alike."""
    shape = tile.shape[0], tile.shape[1] // 2
    return part(tile, (0, 0), shape) + part(tile, (0, shape[1]), shape)
