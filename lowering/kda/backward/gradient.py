"""The state's gradient on its way from a sequence's last chunk to its first."""

from trilith.dialect.arithmetic import Expr, ceil_div, loop, maximum
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.tile.builder import Shared, afresh, keep
from trilith.lowering.kda.carried import Carried
from trilith.lowering.kda.schedules import crowds_registers
from trilith.lowering.kda.staging import in_rows, transposed_in_rows


class Gradient(Carried):
    """`op` has the operands of `kda.scan_backward`."""

    @property
    def _is_crowded(self) -> bool:
        return crowds_registers(self._op.read_keys.type.shape[3])

    def carry_back(self, d_states: Value | None = None, d_residuals: Value | None = None) -> None:
        """Stores the gradient at each chunk's end, and that of its residuals, if it is given their buffers."""
        overlaps = self._schedule.multiply.instruction == "wgmma" and not self._is_crowded
        with self._scanning() as span:
            last = span.first + (ceil_div(maximum(span.stop - span.first, 0), CHUNK) - 1) * CHUNK
            with loop(0 - last, 1 - span.first, CHUNK, carry=self._to_carry(last)) as negated:
                if not self._schedule.workgroup.producer_registers:
                    afresh()  # or the addresses of all the copies would be held through the loop
                row = 0 - negated
                with self._opened("d_output", row) as copy:
                    d_output = copy.T.load() if self._schedule.depth else copy.T  # Only a ring wants its room back.
                d_updates = self._d_updates(d_output, d_states, row)
                if overlaps and d_residuals is not None:
                    self._finish_overlapped(d_updates, d_output, d_residuals, row)
                else:
                    self._finish_in_turn(d_updates, d_output, d_residuals, row)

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
                    self.box(d_states, True, self.strip.span.number_at(row), channel).store(in_rows(rounded))
                part.set(self._decayed(row, channel, row - CHUNK))
                d_updates = pending.wait()
            if self._is_crowded or not self._schedule.depth:
                keep(part, d_updates)
        return d_updates.to(self._element)

    def _finish_overlapped(self, d_updates: Expr, d_output: Expr | Shared, d_residuals: Value, row: Expr) -> None:
        """Both products with `d_updates` run together, and the residuals leave during the next."""
        multiply, element = self._schedule.multiply, self._element
        with self._opened("inverse", row) as inverse, self._opened("solver", row) as solver:
            products = multiply(d_updates, inverse), multiply(d_updates, solver)
            residuals, d_recalled = products[0].wait().to(element), (0.0 - products[1].wait()).to(element)
        for channel, part in self._parts.items():
            with self._opened("queries", row, channel) as queries:
                pending = multiply(d_output, queries, part)
                if channel == 0:
                    self.rows(d_residuals, row).store(transposed_in_rows(residuals))
                part.set(pending.wait())
            self._add(d_recalled, "read_keys", row, channel)

    def _finish_in_turn(self, d_updates: Expr, d_output: Expr | Shared, d_residuals: Value | None, row: Expr) -> None:
        """Holds one product's result at a time, beside a state that may fill half of the registers."""
        multiply, element = self._schedule.multiply, self._element
        for channel in self._parts:
            self._add(d_output, "queries", row, channel)
        if d_residuals is not None:
            with self._opened("inverse", row) as inverse:
                residuals = self._settle(multiply(d_updates, inverse).wait())
                self.rows(d_residuals, row).store(transposed_in_rows(residuals.to(element)))
        with self._opened("solver", row) as solver:
            d_recalled = (0.0 - self._settle(multiply(d_updates, solver).wait())).to(element)
        for channel in self._parts:
            self._add(d_recalled, "read_keys", row, channel)

    def _add(self, left: Expr | Shared, name: str, row: Expr, channel: int) -> None:
        part = self._parts[channel]
        with self._opened(name, row, channel) as right:
            part.set(self._schedule.multiply(left, right, part).wait())
        self._settle(part)
