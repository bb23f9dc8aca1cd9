"""The state on its way through a sequence's chunks."""

from collections.abc import Callable
from dataclasses import dataclass

from trilith.dialect.arithmetic import Expr, loop
from trilith.dialect.kda import CHUNK
from trilith.dialect.kda.base import f32
from trilith.dialect.tile.builder import Pending, Shared, afresh
from trilith.lowering.kda.carried import Carried
from trilith.lowering.kda.staging import shared
from trilith.lowering.products import is_half


@dataclass(frozen=True)
class Sinks:
    """Where a scan's tiles go, each after its chunk's first row. All are transposed and rounded."""

    output: Callable[[Expr, Expr], None] | None = None
    updates: Callable[[Expr, Expr], None] | None = None
    state: Callable[[Expr, int, Expr], None] | None = None  # a part of the one that enters, after its first channel


class State(Carried):
    """`op` has the operands of `kda.scan`."""

    def scan(self, sinks: Sinks) -> None:
        """Takes the state through the strip's span."""
        with self._scanning() as span, loop(span.first, span.stop, CHUNK, carry=self._to_carry(span.first)) as row:
            afresh()
            recalled, output = self._read(row, sinks)
            updates = self._solve(row, recalled)
            if sinks.updates:
                sinks.updates(row, updates)
            left = self._left(updates)
            for channel, part in self._parts.items():
                part.set(self._product(left, "write_keys", row, channel, self._decayed(row, channel, row + CHUNK)))
            if sinks.output:
                sinks.output(row, self._product(left, "scores", row, 0, output).to(self._element))

    def _left(self, tile: Expr) -> Expr | Shared:
        """An operand of several products. Those of f32 take it from shared memory, so it goes there once."""
        return tile if is_half(self._element) else shared(tile)

    def _read(self, row: Expr, sinks: Sinks) -> tuple[Expr, Expr | None]:
        """What the state gives to the chunk's keys and, if there is an output, to its queries."""
        recalled = output = None
        for channel, part in self._parts.items():
            rounded = part.to(self._element)
            if sinks.state:
                sinks.state(row, channel, rounded)
            recalled = self._product(rounded, "read_keys", row, channel, recalled)
            if sinks.output:
                output = self._product(rounded, "queries", row, channel, output)
        assert recalled is not None
        return recalled, output

    def _solve(self, row: Expr, recalled: Expr) -> Expr:
        errors = self._left((self._values(row) - recalled).to(self._element))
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
