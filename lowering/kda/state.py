"""The state on its way through a sequence's chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, Variable, lift, loop, maximum
from trilith.language.tiles import Shared, rematerialize
from trilith.lowering.kda.carried import Carried, Chunk
from trilith.lowering.kda.chunk_units import query_unit
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit, middle_of_f16, peak, unit_for_f16


@dataclass(frozen=True)
class Sinks:
    """Where a scan's tiles go, each after its chunk's first row. All are transposed and rounded."""

    output: Callable[[Expr, Expr], None] | None = None
    updates: Callable[[Expr, Expr], None] | None = None
    state: Callable[[Expr, int, Expr], None] | None = None  # a part of the one that enters, after its first channel
    units: Callable[[Expr, Unit, Unit], None] | None = None  # those of the state and of the updates
    leaving: Callable[[Expr], None] | None = None  # takes the state's parts itself, as they are after the chunk


class _Operand(NamedTuple):
    rounded: Expr
    left: Expr | Shared  # Products of f32 take it from shared memory, so it goes there once for all of them.


class State(Carried):
    """`op` has the operands of `kda.scan`.

    The state is held as it is. An attempt in units rounds it in one for each row, and each chunk's errors and updates
    in another.
    """

    def scan(self, sinks: Sinks) -> None:
        """Takes the state through the slice's span."""
        with self._scanning() as span, loop(span.first, span.stop, CHUNK, carry=self._to_carry(span.first)) as row:
            rematerialize()
            unit = self._unit(*self._parts.values())
            self._step(self._chunk(row), unit, partial(self._rounded, unit), sinks)

    def _step(self, chunk: Chunk, entering: Unit, round_part: Callable[[Variable], Expr], sinks: Sinks) -> None:
        """The formulas of `kda.scan`, transposed. The state's parts are rounded in the unit `entering`."""
        row, product, meanwhile = chunk.row, self._products, self._products.meanwhile
        recalled = read = None
        for channel, part in self._parts.items():
            meanwhile(sinks.state, row, channel, rounded := round_part(part))
            recalled = product(rounded, chunk.read_keys[channel].T, recalled)
            read = product(rounded, chunk.queries[channel].T, read) if sinks.output else None
        assert recalled is not None
        values, of_queries = chunk.values.open().T.load().to(f32()), self._query_unit(row)
        decays = self._token_decays(row)
        from_start = decays.from_start()
        errors, unit = self._errors(row, values, from_start * recalled.wait(), entering)
        to_end = decays.to_end()

        solved = self._solve(errors, chunk.solver.T, chunk.remainder.T)
        from_state = entering / unit * (from_start * read.wait()) if read else None
        updates = solved.then(self._operand)
        writes = solved.then(lambda tile: self._operand(to_end * tile)) if to_end else updates
        meanwhile(chunk.values.close)  # Any sooner, its fence would wait for the load of the decays.
        meanwhile(decays.close)

        written = {}
        for channel in self._parts:
            decayed, load_next = unit.inverse * self._decayed(row, channel), self._decays_after(row, channel, CHUNK)
            written[channel] = product(writes().left, chunk.write_keys[channel], decayed, meanwhile=load_next)
        output = product(updates().left, chunk.scores.T, from_state) if read else None
        meanwhile(sinks.updates, row, updates().rounded)
        meanwhile(sinks.units, row, entering, unit)
        for channel, part in self._parts.items():
            part.set(unit * written[channel].wait())
        self._look_ahead()
        if sinks.output and output:
            sinks.output(row, (unit * of_queries * output.wait()).to(self._element))
        if sinks.leaving:
            sinks.leaving(row)

    def _look_ahead(self) -> None:
        """Work for the next chunk, once the state has left this one."""

    def _rounded(self, unit: Unit, part: Variable) -> Expr:
        return (unit.inverse * part).to(self._element)

    def _unit(self, *tiles: Expr) -> Unit:
        if not self._attempt.in_units:
            return Unit()
        size = peak(*tiles)
        return unit_for_f16(size, size)

    def _query_unit(self, row: Expr) -> Unit:
        norm = self._query_norm(row)
        return Unit() if norm is None else query_unit(norm)

    def _errors(self, row: Expr, values: Expr, recalled: Expr, entering: Unit) -> tuple[Expr | Shared, Unit]:
        """Rounded, and the unit of their updates. They are lifted no further than the state, which those join."""
        errors, unit, of_solver = values - entering * recalled, Unit(), self._solver_unit(row)
        if entering.value is not None:
            lifted = middle_of_f16(peak(errors), entering.value) * lift(1.0)
            unit = Unit(maximum(lifted, of_solver.inverse * lift(2.0**-126)))  # so that their product is normal
        return self._operand(unit.inverse * errors).left, unit * of_solver

    def _operand(self, tile: Expr) -> _Operand:
        rounded = tile.to(self._element)
        return _Operand(rounded, rounded if element_info(self._element).native_mma else shared(rounded))
