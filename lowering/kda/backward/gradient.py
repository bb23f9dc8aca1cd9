"""The state's gradient on its way from a sequence's last chunk to its first."""

from trilith.dialect.arithmetic import Expr, ceil_div, loop, maximum
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.tile.builder import Box, Shared, keep
from trilith.lowering.kda.carried import Carried
from trilith.lowering.kda.staging import in_rows, transposed_in_rows


class Gradient(Carried):
    """`op` has the operands of `kda.scan_backward`."""

    def carry_back(self, d_states: Value, d_residuals: Value) -> None:
        multiply, element = self._schedule.multiply, self._element
        finish = (
            self._finish_overlapped
            if multiply.instruction == "wgmma" and not self._is_crowded
            else self._finish_in_turn
        )
        with self._scanning() as span:
            count = ceil_div(maximum(span.stop - span.first, 0), CHUNK)
            early = self._early_decays(span.number + count - 1)
            with loop(0, count, carry=[*self._parts.values(), *early]) as step:
                number, row = span.number + (count - 1 - step), span.first + (count - 1 - step) * CHUNK
                d_output = self._d_output(row)
                with self._opened("scores", row) as scores:
                    d_updates = multiply(d_output, scores).wait()
                for channel, part in self._parts.items():
                    rounded = part.to(element)
                    with self._opened("write_keys", row, channel) as keys:
                        pending = multiply(rounded, keys.T, d_updates)
                        self.box(d_states, True, number, channel).store(in_rows(rounded))
                        part.set(part * (early[0] if early else self._decays(number, channel)))
                        d_updates = pending.wait()
                    if not early:
                        keep(part, d_updates)
                for decays in early:
                    decays.set(self._decays(number - 1, 0))
                finish(d_updates.to(element), d_output, self.rows(d_residuals, row), row)

    def _d_output(self, row: Expr) -> Expr | Shared:
        """A large state leaves no registers for it. It then has no ring, and so may stay where it was copied."""
        with self._opened("d_output", row) as copy:
            return copy.T if self._is_crowded and not self._schedule.depth else copy.T.load()

    def _finish_overlapped(self, d_updates: Expr, d_output: Expr | Shared, d_residuals: Box, row: Expr) -> None:
        """Both products with `d_updates` run together, and the residuals leave during the next."""
        multiply, element = self._schedule.multiply, self._element
        with self._opened("inverse", row) as inverse, self._opened("solver", row) as solver:
            products = multiply(d_updates, inverse), multiply(d_updates, solver)
            residuals, d_recalled = products[0].wait().to(element), (0.0 - products[1].wait()).to(element)
        for channel, part in self._parts.items():
            with self._opened("queries", row, channel) as queries:
                pending = multiply(d_output, queries, part)
                if channel == 0:
                    d_residuals.store(transposed_in_rows(residuals))
                part.set(pending.wait())
            self._add(d_recalled, "read_keys", row, channel)

    def _finish_in_turn(self, d_updates: Expr, d_output: Expr | Shared, d_residuals: Box, row: Expr) -> None:
        """Holds one product's result at a time, beside a state that may fill half of the registers."""
        multiply, element = self._schedule.multiply, self._element
        for channel in self._parts:
            self._add(d_output, "queries", row, channel)
        with self._opened("inverse", row) as inverse:
            d_residuals.store(transposed_in_rows(multiply(d_updates, inverse).wait().to(element)))
        with self._opened("solver", row) as solver:
            d_recalled = (0.0 - multiply(d_updates, solver).wait()).to(element)
        for channel in self._parts:
            self._add(d_recalled, "read_keys", row, channel)

    def _add(self, left: Expr | Shared, name: str, row: Expr, channel: int) -> None:
        part = self._parts[channel]
        with self._opened(name, row, channel) as right:
            part.set(self._schedule.multiply(left, right, part).wait())
        self._settle(part)
