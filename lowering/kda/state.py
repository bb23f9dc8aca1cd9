"""The state on its way through a sequence's chunks."""

from collections.abc import Callable
from dataclasses import dataclass

from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, lift, loop, maximum
from trilith.language.tiles import Pending, Shared, rematerialize
from trilith.lowering.kda.carried import Carried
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
    leaving: Callable[[Expr, int, Expr], None] | None = None  # a part of the state after the chunk, not yet rounded


class State(Carried):
    """`op` has the operands of `kda.scan`.

    The state is held as it is. An attempt in units rounds it in one for each row, and each chunk's errors and updates
    in another.
    """

    def scan(self, sinks: Sinks) -> None:
        """Takes the state through the slice's span."""
        with self._scanning() as span, loop(span.first, span.stop, CHUNK, carry=self._to_carry(span.first)) as row:
            rematerialize()
            entering, of_queries = self._unit(*self._parts.values()), self._query_unit(row)
            recalled, output = self._read(row, entering, sinks)
            errors, unit = self._errors(row, self._values(row), recalled, entering)
            updates = self._solve(row, errors)
            if sinks.updates:
                sinks.updates(row, updates)
            if sinks.units:
                sinks.units(row, entering, unit)
            left = self._left(updates)
            for channel, part in self._parts.items():
                decayed = unit.inverse * self._decayed(row, channel, row + CHUNK)
                part.set(unit * self._product(left, "write_keys", row, channel, decayed))
                if sinks.leaving:
                    sinks.leaving(row, channel, part)
            if sinks.output and output is not None:
                output = self._product(left, "scores", row, 0, entering / unit * output)
                sinks.output(row, (unit * of_queries * output).to(self._element))

    def _unit(self, *tiles: Expr) -> Unit:
        if not self._attempt.in_units:
            return Unit()
        size = peak(*tiles)
        return unit_for_f16(size, size)

    def _query_unit(self, row: Expr) -> Unit:
        norm = self._query_norm(row)
        return Unit() if norm is None else query_unit(norm)

    def _errors(self, row: Expr, values: Expr, recalled: Expr, entering: Unit) -> tuple[Expr, Unit]:
        """Rounded, and the unit of their updates. They are lifted no further than the state, which those join."""
        errors, unit, of_solver = values - entering * recalled, Unit(), self._solver_unit(row)
        if entering.value is not None:
            lifted = middle_of_f16(peak(errors), entering.value) * lift(1.0)
            unit = Unit(maximum(lifted, of_solver.inverse * lift(2.0**-126)))  # so that their product is normal
        return (unit.inverse * errors).to(self._element), unit * of_solver

    def _left(self, tile: Expr) -> Expr | Shared:
        """An operand of several products. Those of f32 take it from shared memory, so it goes there once."""
        return tile if element_info(self._element).native_mma else shared(tile)

    def _read(self, row: Expr, unit: Unit, sinks: Sinks) -> tuple[Expr, Expr | None]:
        """What the state gives to the chunk's keys and, if there is an output, to its queries."""
        recalled = output = None
        for channel, part in self._parts.items():
            rounded = (unit.inverse * part).to(self._element)
            if sinks.state:
                sinks.state(row, channel, rounded)
            recalled = self._product(rounded, "read_keys", row, channel, recalled)
            if sinks.output:
                output = self._product(rounded, "queries", row, channel, output)
        assert recalled is not None
        return recalled, output

    def _solve(self, row: Expr, rounded: Expr) -> Expr:
        errors = self._left(rounded)
        self._close("v")
        correction = None if self._op.remainder is None else self._product(errors, "remainder", row, 0, None)
        return self._product(errors, "solver", row, 0, correction).to(self._element)

    def _values(self, row: Expr) -> Expr:
        return self._open("v", row).T.load().to(f32())

    def _start(self, rows: Expr | Shared, name: str, row: Expr, channel: int, total: Expr | Pending | None) -> Pending:
        """Each product has a prepared tile on its right, which the caller closes once it has waited."""
        tile = self._open(name, row, channel)
        return self._schedule.multiply(rows, tile if name == "write_keys" else tile.T, total)

    def _product(self, rows: Expr | Shared, name: str, row: Expr, channel: int, total: Expr | None) -> Expr:
        return self._settle(self._finish(self._start(rows, name, row, channel, total), name))

    def _finish(self, product: Pending, *names: str) -> Expr:
        result = product.wait()
        self._close(*names)
        return result
