"""Decay within a chunk, for warps that each take a block of it.

Within a run the exponents are products with the gates, as in `decay.py`. Across whole runs and blocks they are sums of
the gates before those were rounded, and for each channel one thread works out a table of the decays.
"""

from collections.abc import Iterable

from trilith.dialect.kda import CHUNK
from trilith.language.arithmetic import Expr, Operand, at_least, exp2, where
from trilith.language.tiles import Shared, fold, full, iota, repeat_rows
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.decay import FLOOR, MAGNIFIED, UNIT, fine_type, row_numbers
from trilith.lowering.kda.runs import BLOCK, BLOCKS, RUN, Runs
from trilith.lowering.kda.staging import shared


class BlockDecays:
    """It also stores the decay across the chunk. Rows past the chunk's last token do not decay."""

    def __init__(self, channels: Channels) -> None:
        self._multiply, self._element = channels.schedule.block_multiply, channels.element
        fine = fine_type(channels.element)
        gates = channels.log_decays(UNIT)
        if channels.undecayed_rows is not None:
            gates = where((row_numbers() == 0) & (channels.undecayed_rows == 1), 0.0, gates)
        self._gates = shared(at_least(gates.to(fine), FLOOR))

        def weights(tokens: Expr) -> Expr:
            return where(tokens < channels.tokens, 1 / MAGNIFIED, 0.0)

        self._weights = weights(iota((CHUNK, BLOCK), 1) + (row_numbers() & -BLOCK)).to(fine)
        totals = shared(fold(gates * weights(row_numbers()), RUN))
        firsts, lasts = (
            [totals.load_strided(2 * BLOCKS, 2 * block + run) for block in range(BLOCKS)] for run in (0, 1)
        )
        logs = [first + last for first, last in zip(firsts, lasts, strict=True)]

        def across(first: int, stop: int) -> Expr:
            return exp2(sum(logs[first + 1 : stop], logs[first])) if first < stop else full((1, gates.shape[1]), 1.0)

        channels.store_decays(across(0, BLOCKS))
        self._first_run, self._last_run = self._table(map(exp2, firsts)), self._table(map(exp2, lasts))
        self._since = [self._table(across(first, own) for own in range(BLOCKS)) for first in range(BLOCKS - 1)]
        self._to_end = self._table(across(own + 1, BLOCKS) for own in range(BLOCKS))

    def factors(self, boundary: Operand) -> Expr:
        """The decay between each row and the boundary just before row `boundary` of its run."""
        columns, rows = iota((CHUNK, BLOCK), 1), row_numbers() % BLOCK
        between = (columns < (rows & RUN) + boundary) ^ (columns < rows + 1)
        ones = where(between, 1.0, 0.0).to(self._gates.element)
        return exp2(self._multiply.blockwise(ones * self._weights, self._gates)).to(self._element)

    def from_block_start(self, rows: Runs) -> Expr:
        """Takes rows that have decayed from the start of their run."""
        return Runs(rows.first, rows.last * repeat_rows(self._first_run.load(), RUN)).joined()

    def to_block_end(self, rows: Runs) -> Expr:
        """Takes rows that have decayed to the end of their run."""
        return Runs(rows.first * repeat_rows(self._last_run.load(), RUN), rows.last).joined()

    def since(self, block: int) -> Expr:
        """From the start of that block to the start of each row's own."""
        return repeat_rows(self._since[block].load(), BLOCK)

    def to_end(self) -> Expr:
        """From the end of each row's block to the end of the chunk."""
        return repeat_rows(self._to_end.load(), BLOCK)

    def _table(self, rows: Iterable[Expr]) -> Shared:
        """With a row for each block."""
        table = Shared.allocate((BLOCKS, self._gates.shape[1]), self._element)
        for block, row in enumerate(rows):
            table.store_strided(row.to(self._element), block)
        return table
