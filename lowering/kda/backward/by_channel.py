"""A chunk's gradients under a gate for each channel. Tiles have a channel in each row, as `pairs.py` explains."""

from contextlib import ExitStack
from functools import partial

from trilith.dialect.kda import CHUNK
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, element_info, f32
from trilith.language.arithmetic import LOG2_E, Expr, minimum, where
from trilith.language.tiles import (
    Shared,
    concat,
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
from trilith.lowering.kda.backward.block_gates import BlockGates, RoundedGates, SummedGates
from trilith.lowering.kda.backward.chunk import Chunk, sum_from_the_end
from trilith.lowering.kda.backward.pairs import NOTHING, Ends, Pairs, Tokens, over_channels
from trilith.lowering.kda.backward.place import columns, turned
from trilith.lowering.kda.backward.through_states import ThroughStates, TokenSums
from trilith.lowering.kda.decay import MAGNIFIED
from trilith.lowering.kda.inputs import Gates
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit

# A decay of 2^-64 leaves as little as any stronger one, and a sum of such gates still resolves the weak ones after it.
_FLOOR = -64.0


class ByChannel(Chunk):
    def write(self, units: dict[str, Unit], undecayed_rows: Expr | None) -> None:
        op, place, self._undecayed_rows = self._op, self._place, undecayed_rows
        rematerialize()
        strengths, tokens = self._strengths(), place.stop - place.first
        self._real, before_last = _marks(tokens, f32()), _marks(tokens - 1, self._schedule.pairs.element)
        states = ThroughStates(op, self._schedule, self._reader, strengths, self._results.get("v"), units)
        with columns(op.q.type.shape[3], self._channels) as column, ExitStack() as held:
            rematerialize()
            gates = transforms.LoadedGates.of(Gates(place.kernel, op, place.head), column, self._channels)
            ends = Ends(*states.channels(self._number, column), before_last)
            self._write_channels(column, gates, states.tokens, ends, strengths, held)
        self._store_d_beta(states.tokens.d_strengths.load(), strengths)

    def _write_channels(
        self, column: Expr, gates: Gates, sums: TokenSums, ends: Ends, strengths: Shared, held: ExitStack
    ) -> None:
        op, pairs, side = self._op, self._schedule.pairs, self._side
        rematerialize()
        has_room = "g" in self._depths or all(element_bytes(each.type) <= 2 for each in (op.q, op.g))
        rows = self._reader.hold("qkg" if has_room else "qk", column, (CHUNK, self._channels), held)
        norms = {name: self._normalize(name, rows[name]) for name in "qk" if op.normalize}
        raw_gates = partial(self._raw_gates, rows.get("g"), column)
        tokens = Tokens(
            lambda number: rows["q"].T.part((0, number * side), pairs.shape).to(f32()),
            lambda number: rows["k"].T.part((0, number * side), pairs.shape).to(f32()),
            (lambda number: strengths.part((0, number * side), (1, side))) if op.beta_form == "given" else None,
            [self._gates(each, gates, raw_gates(each), column) for each in range(CHUNK // side)],
            op.normalize,
        )
        rematerialize()
        all_pairs = Pairs(pairs, tokens, sums.triangles, ends)
        later, db, waiting = all_pairs.forwards(), list[Expr](), list[list[Expr]]()
        types = self._staged, self._staged, op.g.type.element_type
        shares = dict.fromkeys(transforms.gate_parameters(op), full((self._channels, side // 2), NOTHING))
        for number, found in all_pairs.backwards():
            db[:0] = found.db
            dg, row = self._from_the_end(found.dg, later), number * side
            later = pick(dg, side, 0)
            unit = sums.triangles.unit  # It joins other factors where it can, which keeps the code within the cache.
            if op.gate_form == "given":
                dg = unit * dg
            else:
                dg *= self._real.part((0, row), (1, side))
                x = transpose(gates.biased(raw_gates(number), column))
                if op.gate_form == "softplus":  # Past the floor dg is rounding, which a huge x would magnify.
                    x = minimum(x, -_FLOOR / LOG2_E / gates.rate())
                dg, terms = transforms.through_gate(dg, x, gates, unit, rough=self._rounds_gates)
                shares = {name: share + _halves_summed(terms[name]) for name, share in shares.items()}
                schedule_barrier(*shares.values())
            waiting.insert(0, list(map(Expr.to, (found.dq, found.dk, dg), types)))
            if row % self._rows_at_a_time(*types) == 0:
                tiles = turned([concat(blocks) for blocks in zip(*waiting, strict=True)])
                for name, tile in zip("qkg", tiles, strict=True):
                    self._store_block(name, tile, row, column, rows, norms, Unit() if name == "g" else unit)
                waiting.clear()
        self.store_shares({name: reduce(share, "sum") for name, share in shares.items()}, column)
        if db:
            sums.d_strengths.store(sums.d_strengths.load() + sums.triangles.unit * over_channels(db))

    def _raw_gates(self, copy: Shared | None, column: Expr, number: int) -> Expr:
        """Of one block, with a token in each row. With no room for a copy, they are read from their buffer twice."""
        row, shape = number * self._side, (self._side, self._channels)
        return self._reader.load("g", column, shape, row) if copy is None else copy.part((row, 0), shape)

    @property
    def _rounds_gates(self) -> bool:
        return element_info(self._schedule.pairs.element).native_mma

    def _gates(self, number: int, gate: Gates, raw: Expr, column: Expr) -> BlockGates:
        unit = MAGNIFIED if self._rounds_gates else 1
        gates = transpose(gate.log_decays(raw, column, LOG2_E * unit, rough=self._rounds_gates))
        if not self._op.has_safe_gate:
            gates = where(gates < _FLOOR * unit, _FLOOR * unit, gates)
        if number == 0 and self._undecayed_rows is not None:
            gates = where(iota((1, self._side), 1) < self._undecayed_rows, 0.0, gates)
        gates *= self._real.part((0, number * self._side), (1, self._side))
        if self._rounds_gates:
            return RoundedGates(self._schedule.pairs.multiply, gates.to(ir.F16Type.get()))
        return SummedGates(running_sum(gates))

    def _from_the_end(self, terms: Expr, later: Expr) -> Expr:
        """Their running sums, and `later`. Tensor cores take each term as two pieces, which hold 16 of its bits."""
        piece = self._schedule.piece_type
        if piece is None:
            return sum_from_the_end(terms) + later
        multiply, square, high = self._schedule.pairs.multiply, (self._side, self._side), terms.to(piece)
        ones = where(iota(square, 0) >= iota(square, 1), 1.0, 0.0).to(piece)
        low = (terms - high.to(f32())).to(piece)
        return multiply(high, ones, multiply(low, ones, later.broadcast(terms.shape))).wait()


def _marks(count: Expr, element: ir.Type) -> Shared:
    """A row that starts with so many ones. Multiplying by it takes fewer instructions than comparing."""
    return shared(where(iota((1, CHUNK), 1) < count, 1.0, 0.0).to(element))


def _halves_summed(tile: Expr) -> Expr:
    """The left one and the right one, which each thread holds alike."""
    shape = tile.shape[0], tile.shape[1] // 2
    return part(tile, (0, 0), shape) + part(tile, (0, shape[1]), shape)
