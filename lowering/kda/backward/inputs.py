"""The gradients of a chunk's inputs, in one kernel: through the states, through its pairs, and through the transforms.

Nothing between these steps leaves the chip. Tiles have a channel in each row, as `pairs.py` explains.
"""

from contextlib import ExitStack
from functools import partial

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import bits_of
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, f32
from trilith.language.arithmetic import LOG2_E, Expr, when, where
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
from trilith.lowering.host import Host, allocate, size
from trilith.lowering.kda.backward import transforms
from trilith.lowering.kda.backward.padding import clear_padding
from trilith.lowering.kda.backward.pairs import NOTHING, Ends, Pairs, Tokens, over_channels
from trilith.lowering.kda.backward.place import Place, Reader, columns, turned
from trilith.lowering.kda.backward.schedules import InputsSchedule, for_inputs
from trilith.lowering.kda.backward.through_states import SCANNED, ThroughStates, TokenSums
from trilith.lowering.kda.chunk_units import beside
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.inputs import Gates, inverse_norm, inverse_norm_in_steps, strength
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit
from trilith.lowering.rules import lowers

# A decay of 2^-64 leaves as little as any stronger one, and a sum of such gates still resolves the weak ones after it.
_FLOOR = -64.0


@lowers(kda.InputsBackward)
def inputs_backward(op: kda.InputsBackward, host: Host) -> list[Value]:
    schedule, chunks, (_, _, heads, width) = for_inputs(host.target, op), Chunks(op.q, op.cu_seqlens), op.g.type.shape
    rows = [size(op.q, 0), size(op.q, 1)]
    # A workgroup can finish dq and dk only if it sees all that they are summed over.
    finishes = heads == op.q.type.shape[2] and not (op.normalize and width > schedule.pairs.channels)
    types = {name: getattr(op, name).type for name in ("q", "k", "v", "g", "beta")}
    types |= {} if finishes else dict.fromkeys("qk", ir.RankedTensorType.get(op.g.type.shape, f32()))
    gradients = {name: allocate(type_, rows) for name, type_ in types.items()}
    shares = transforms.allocate_shares(op, chunks.count)

    with host.kernel("kda_inputs_backward", schedule.workgroup, chunks.count * heads) as kernel:
        span = chunks.chunk(kernel, kernel.item // heads)
        place = Place(kernel, span.first, span.stop, kernel.item % heads, heads)
        chunk = _Chunk(op, schedule, place, span.number, gradients | shares, finishes)
        with when(span.first < span.stop):
            found, firsts = (
                {name: beside(host, kernel, getattr(op, name)) for name in SCANNED},
                FirstDecays.beside(host, op.states),
            )
            units = {name: Unit(each.read(span.number, place.head) if each else None) for name, each in found.items()}
            chunk.write(units, firsts.undecayed_rows(kernel, span) if firsts else None)
        with when(span.first >= span.stop), columns(width, schedule.pairs.channels) as column:
            chunk.store_shares(dict.fromkeys(shares, full((1, schedule.pairs.channels), 0.0)), column)
    if not finishes:
        gradients |= {name: transforms.finish_keys(host, op, getattr(op, name), gradients[name]) for name in "qk"}
    clear_padding(host, op.cu_seqlens, list(gradients.values()))
    return [*gradients.values(), *transforms.sum_shares(host, op, shares)]


class _Chunk:
    def __init__(
        self,
        op: kda.InputsBackward,
        schedule: InputsSchedule,
        place: Place,
        number: Expr,
        results: dict[str, Value],
        finishes: bool,
    ) -> None:
        self._op, self._schedule, self._place, self._number = op, schedule, place, number
        self._results, self._finishes = results, finishes
        self._depths = schedule.depths
        self._reader = Reader(op, place, self._depths)
        self._side, self._channels = schedule.pairs.block, schedule.pairs.channels

    def write(self, units: dict[str, Unit], undecayed_rows: Expr | None) -> None:
        op, place, self._undecayed_rows = self._op, self._place, undecayed_rows
        rematerialize()
        strengths = shared(strength(place.scalars(op.beta, CHUNK).load((1, CHUNK)), op.beta_form))
        states = ThroughStates(op, self._schedule, self._reader, strengths, self._results["v"], units)
        with columns(op.q.type.shape[3], self._channels) as column, ExitStack() as held:
            rematerialize()
            gates = transforms.LoadedGates.of(Gates(place.kernel, op, place.head), column, self._channels)
            ends = Ends(*states.channels(self._number, column), lambda number: self._before(number, place.stop - 1))
            share = self._write_channels(column, gates, states.tokens, ends, strengths, held)
            states.tokens.d_strengths.store(states.tokens.d_strengths.load() + share)
        d_beta = transforms.through_strength(states.tokens.d_strengths.load(), strengths.load(), op.beta_form)
        place.scalars(self._results["beta"], CHUNK).store(d_beta.to(op.beta.type.element_type))

    def store_shares(self, shares: dict[str, Expr], column: Expr) -> None:
        for name, share in shares.items():
            buffer = self._place.kernel.buffer(self._results[name])
            buffer.box([self._number, self._place.head, column], [1, 1, self._channels]).store(share)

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
        later, rows_shape, db = all_pairs.forwards(), (side, self._channels), list[Expr]()
        shares = dict.fromkeys(transforms.gate_parameters(op), full((self._channels, side // 2), NOTHING))
        for number, found in all_pairs.backwards():
            db.insert(0, found.db)
            dg, row = _sum_from_the_end(found.dg) + later, number * side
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
                if name in norms and self._finishes:
                    normalized = rows[name].part((row, 0), rows_shape).to(f32())
                    tile = transforms.through_norm(tile, normalized, unit * norms[name].part((row, 0), (side, 1)))
                elif name != "g":
                    tile = unit * tile
                result = self._results[name]
                self._place.box(result, column, rows_shape, row).store(tile.to(result.type.element_type))
        self.store_shares({name: reduce(share, "sum") for name, share in shares.items()}, column)
        return sums.triangles.unit * over_channels(db)

    def _normalize(self, name: str, rows: Shared) -> Shared:
        """Does so in place, and gives each row's factor."""
        x, tensor = rows.load(), getattr(self._op, name)
        width = tensor.type.shape[3]

        def load(column: Expr) -> Expr:
            return x if width <= self._channels else self._place.box(tensor, column, rows.shape).load()

        # Four warps have no registers to spare for a branch.
        is_quick = width <= self._channels and self._schedule.workgroup.warps > 4
        factors = inverse_norm(x) if is_quick else inverse_norm_in_steps(CHUNK, width, self._channels, load)
        rows.store((x.to(f32()) * factors).to(x.element))
        return shared(factors)

    def _raw_gates(self, copy: Shared | None, column: Expr, number: int) -> Expr:
        """Of one block, with a token in each row. With no room for a copy, they are read from their buffer twice."""
        row, shape = number * self._side, (self._side, self._channels)
        return self._reader.load("g", column, shape, row) if copy is None else copy.part((row, 0), shape)

    def _summed(self, number: int, log_decays: Expr) -> Expr:
        gates = transpose(log_decays)
        if not self._op.safe_gate:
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


def _sum_from_the_end(tile: Expr) -> Expr:
    """Running sums from right to left. The total less a running sum would let early tokens disturb later ones."""
    for width in bits_of(tile.shape[1] - 1):
        tile += where((iota((1, tile.shape[1]), 1) & width) == 0, pick(tile, 2 * width, width), NOTHING)
    return tile
