"""The state's gradient on its way from a sequence's last chunk to its first."""

from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Variable, absolute, ceil_div, lift, loop, maximum, minimum
from trilith.language.tiles import Shared, full, reduce, rematerialize, schedule_barrier
from trilith.lowering.kda.carried import Carried
from trilith.lowering.kda.chunk_units import RowUnits, query_unit
from trilith.lowering.kda.schedules import crowds_registers
from trilith.lowering.kda.staging import in_rows, transposed_in_rows
from trilith.lowering.kda.units import Unit, peak, unit_for_f16

_SPREAD = 0.25  # A query's norm is spread over its channels, so it adds about this much less to each.


class Gradient(Carried):
    """`op` has the operands of `kda.scan_backward`."""

    @property
    def _is_crowded(self) -> bool:
        return crowds_registers(self._op.read_keys.type.shape[3])

    def carry_back(
        self, d_states: Value | None = None, d_residuals: Value | None = None, units: RowUnits | None = None
    ) -> None:
        """Stores the gradient at each chunk's end, and that of its residuals, if it is given their buffers."""
        overlaps = self._schedule.multiply.method.asynchronous and not self._is_crowded
        self._peaks = [Variable(full((self._shape[0], 1), 0.0))] if self._attempt.is_on_trial else []
        with self._scanning() as span:
            last = span.first + (ceil_div(maximum(span.stop - span.first, 0), CHUNK) - 1) * CHUNK
            with loop(0 - last, 1 - span.first, CHUNK, carry=[*self._to_carry(last), *self._peaks]) as negated:
                if not self._schedule.workgroup.producer_registers:
                    rematerialize()  # or the addresses of all the copies would be held through the loop
                row = 0 - negated
                d_output, unit = self._d_output(row)
                if units:
                    self.store_units(units, row, unit)
                d_updates = self._d_updates(d_output, d_states, row)
                if overlaps and d_residuals is not None:
                    self._finish_overlapped(d_updates, d_output, d_residuals, row)
                else:
                    self._finish_serially(d_updates, d_output, d_residuals, row)
                for part in self._parts.values():
                    part.set(unit * part)

    def _d_output(self, row: Expr) -> tuple[Expr | Shared, Unit]:
        """Also gives the one unit of all the chunk's work, and brings the parts to it."""
        norm = self._query_norm(row)
        with self._opened("d_output", row) as copy:
            if not self._attempt.in_units:
                return copy.T.load() if self._schedule.depth else copy.T, Unit()  # Only a ring wants its room back.
            d_output = copy.T.load().to(f32())
        norm = lift(1.0) if norm is None else norm
        of_queries, held, arriving = query_unit(norm), peak(*self._parts.values()), peak(d_output)
        most = maximum(held, maximum(arriving * norm, of_queries * arriving))
        unit = unit_for_f16(maximum(held, arriving * (norm * _SPREAD)), most)
        for part in self._parts.values():
            part.set(unit.inverse * part)
        # The output's gradient takes on the queries' unit. That overflows only for a row of zeros.
        factor = minimum(of_queries / unit * lift(1.0), 2.0**127)
        return (d_output * factor).to(self._element), unit

    def _store_residuals(self, d_residuals: Value, row: Expr, residuals: Expr) -> None:
        """Nothing takes their overflow on to the gradient, so an attempt on trial looks out for it."""
        self.rows(d_residuals, row).store(transposed_in_rows(residuals))
        for each in self._peaks:
            each.set(maximum(each, reduce(absolute(residuals), "max").to(f32())))

    def _mean_magnitudes(self) -> Expr:
        return super()._mean_magnitudes() + self._peaks[0] * 0.0  # which is NaN for an infinite peak

    def _d_updates(self, d_output: Expr | Shared, d_states: Value | None, row: Expr) -> Expr:
        """Each part of the gradient is stored, and then decays, under its product."""
        multiply = self._schedule.multiply
        with self._opened("scores", row) as scores:
            d_updates = self._settle(multiply(d_output, scores).wait())
        for channel, part in self._parts.items():
            rounded = part.to(self._element)
            with self._opened("write_keys", row, channel) as keys:
                pending = multiply(rounded, keys.T, d_updates)
                if d_states is not None:
                    self.box(d_states, True, self.slice.span.number_at(row), channel).store(in_rows(rounded))
                part.set(self._decayed(row, channel, row - CHUNK))
                d_updates = pending.wait()
            if self._is_crowded or not self._schedule.depth:
                schedule_barrier(part, d_updates)
        return d_updates.to(self._element)

    def _finish_overlapped(self, d_updates: Expr, d_output: Expr | Shared, d_residuals: Value, row: Expr) -> None:
        """Both products with `d_updates` run together, and the residuals leave during the next."""
        multiply, element = self._schedule.multiply, self._element
        with self._opened("inverse", row) as inverse, self._opened("solver", row) as solver:
            products = multiply(d_updates, inverse), multiply(d_updates, solver)
            residuals = products[0].wait().to(element)
            d_recalled = (0.0 - self._solver_unit(row) * products[1].wait()).to(element)
        for channel, part in self._parts.items():
            with self._opened("queries", row, channel) as queries:
                pending = multiply(d_output, queries, part)
                if channel == 0:
                    self._store_residuals(d_residuals, row, residuals)
                part.set(pending.wait())
            self._add(d_recalled, "read_keys", row, channel)

    def _finish_serially(self, d_updates: Expr, d_output: Expr | Shared, d_residuals: Value | None, row: Expr) -> None:
        """Holds one product's result at a time, beside a state that may fill half of the registers."""
        multiply, element = self._schedule.multiply, self._element
        for channel in self._parts:
            self._add(d_output, "queries", row, channel)
        if d_residuals is not None:
            with self._opened("inverse", row) as inverse:
                residuals = self._settle(multiply(d_updates, inverse).wait())
                self._store_residuals(d_residuals, row, residuals.to(element))
        with self._opened("solver", row) as solver:
            d_recalled = (0.0 - self._solver_unit(row) * self._settle(multiply(d_updates, solver).wait())).to(element)
        for channel in self._parts:
            self._add(d_recalled, "read_keys", row, channel)

    def _add(self, left: Expr | Shared, name: str, row: Expr, channel: int) -> None:
        part = self._parts[channel]
        with self._opened(name, row, channel) as right:
            part.set(self._schedule.multiply(left, right, part).wait())
        self._settle(part)
