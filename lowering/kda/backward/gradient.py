"""The state's gradient on its way from a sequence's last chunk to its first."""

from collections.abc import Mapping

from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Variable, absolute, lift, loop, maximum, minimum
from trilith.language.tiles import Shared, full, reduce, rematerialize, schedule_barrier
from trilith.lowering.kda.carried import Carried, Chunk
from trilith.lowering.kda.chunk_units import RowUnits, query_unit
from trilith.lowering.kda.products import Tile
from trilith.lowering.kda.schedules import crowds_registers
from trilith.lowering.kda.staging import in_rows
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
        self._peaks = [Variable(full((self._shape[0], 1), 0.0))] if self._attempt.is_on_trial else []
        with self._scanning() as span:
            last = span.first + (span.chunk_count - 1) * CHUNK
            with loop(0 - last, 1 - span.first, CHUNK, carry=[*self._to_carry(last), *self._peaks]) as negated:
                if not self._schedule.workgroup.producer_registers:
                    rematerialize()  # or the addresses of all the copies would be held through the loop
                self._step(self._chunk(0 - negated), d_states, d_residuals, units)

    def _step(self, chunk: Chunk, d_states: Value | None, d_residuals: Value | None, units: RowUnits | None) -> None:
        """The formulas of `kda.scan_backward`, transposed."""
        row, product, element = chunk.row, self._products, self._element
        decays = self._token_decays(row)
        from_start, to_end = decays.from_start(), decays.to_end()
        d_output, unit = self._d_output(chunk)
        decays.close()
        if units:
            self.store_units(units, row, unit)
        if self._undecayed:
            written = to_end * self._through_writes(chunk, None, d_states)
            adding = product.start(d_output, chunk.scores, written)
            for channel, part in self._parts.items():
                part.set(self._decayed(row, channel))
            loaded = d_output.load() if isinstance(d_output, Shared) else d_output
            d_updates, d_output = adding.wait().to(element), (from_start * loaded.to(f32())).to(element)
        else:
            d_updates = self._through_writes(chunk, product(d_output, chunk.scores).wait(), d_states).to(element)

        if not product.overlap:  # which frees the registers of the output's gradient
            self._add(d_output, chunk.queries)
        inverted = None if d_residuals is None or self._op.inverse is None else product(d_updates, chunk.inverse)
        solved = self._solve(d_updates, chunk.solver, chunk.remainder)
        residuals = inverted.wait().to(element) if inverted else None
        dv = self._solver_unit(row) * solved.wait()
        d_recalled = (0.0 - from_start * dv).to(element)
        if d_residuals is not None:
            product.meanwhile(
                self._store_residuals, d_residuals, row, dv.to(element) if residuals is None else residuals
            )
        if product.overlap:
            self._add(d_output, chunk.queries)
        self._add(d_recalled, chunk.read_keys)
        for part in self._parts.values():
            part.set(unit * part)

    def _through_writes(self, chunk: Chunk, total: Expr | None, d_states: Value | None) -> Expr:
        """Adds the gradient's product with the write keys. Meanwhile each part is stored, and decays if they have."""
        for channel, part in self._parts.items():
            adding = self._products.start(rounded := part.to(self._element), chunk.write_keys[channel].T, total)
            if d_states is not None:
                self.box(d_states, True, self.slice.span.number_at(chunk.row), channel).store(in_rows(rounded))
            if not self._undecayed:
                part.set(self._decayed(chunk.row, channel))
                self._decays_after(chunk.row, channel, -CHUNK)()
            total = adding.wait()
            if self._is_crowded or not self._schedule.depth:
                schedule_barrier(part, total)
        assert total is not None
        return total

    def _add(self, left: Expr | Shared, right: Mapping[int, Tile]) -> None:
        for channel, part in self._parts.items():
            part.set(self._products(left, right[channel], part).wait())

    def _d_output(self, chunk: Chunk) -> tuple[Expr | Shared, Unit]:
        """Also gives the one unit of all the chunk's work, and brings the parts to it."""
        norm, copy = self._query_norm(chunk.row), chunk.values.open().T
        if not (self._attempt.in_units or self._schedule.depth):  # Only a ring wants its room back.
            return copy, Unit()
        loaded = copy.load()
        chunk.values.close()
        if not self._attempt.in_units:
            return loaded, Unit()
        d_output, norm = loaded.to(f32()), lift(1.0) if norm is None else norm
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
        self.store_rows(d_residuals, row, residuals)
        for each in self._peaks:
            each.set(maximum(each, reduce(absolute(residuals), "max").to(f32())))

    def _mean_magnitudes(self) -> Expr:
        return super()._mean_magnitudes() + self._peaks[0] * 0.0  # which is NaN for an infinite peak
