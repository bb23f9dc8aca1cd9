"""A segment's summary, from one pass against the direction of its scan.

The pass carries the identity, which becomes the transpose of the transition M from the chunk at hand to the segment's
end. That also tells how much of each of the chunk's values is left at the end, so Z is a sum of products that no later
step waits for. The pass ends with the tiles that the scan starts with, which are then in the L2 cache.
"""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import element_info
from trilith.language.arithmetic import Expr, Variable, loop
from trilith.language.tiles import full
from trilith.lowering.kda.carried import Carried, Chunk
from trilith.lowering.kda.products import Product, Tile
from trilith.lowering.kda.schedules import ScanSchedule

_MOST_VALUES = 128  # whose sums fit in registers beside the transition


def fits_adjoint(schedule: ScanSchedule, values: Value, key_width: int) -> bool:
    """It rounds in no units."""
    has_room = schedule.overlaps_at(key_width) and values.type.shape[3] <= _MOST_VALUES
    return has_room and not element_info(values.type).lacks_range


class Adjoint(Carried):
    """Some rows of M's transpose, and of Z's. `op` is `kda.segment_starts` or `kda.split_scan_backward`."""

    def scan(self) -> None:
        is_backward = isinstance(self._op, kda.ScanBackward)
        name, step = ("d_output", self._gradient_step) if is_backward else ("v", self._state_step)
        width = max(next_power_of_two(getattr(self._op, name).type.shape[3]), self._shape[0])
        self._written = Variable(full((self._shape[0], width), 0.0))
        with self._scanning() as span, loop(0, span.chunk_count, carry=[self._parts[0], self._written]) as count:
            row = span.first + (count if is_backward else span.chunk_count - 1 - count) * CHUNK
            step(self._chunk(row), self._tile(name, row, 0, width))

    def _state_step(self, chunk: Chunk, values: Tile) -> None:
        product, transition = self._products, self._parts[0]
        reach = product(transition.to(self._element), chunk.write_keys[0].T)
        decays = self._token_decays(chunk.row)
        from_start, to_end = decays.from_start(), decays.to_end()
        decays.close()
        rounded = (to_end * reach.wait()).to(self._element)
        solved = self._solve(rounded, chunk.solver, chunk.remainder)
        decayed = self._decayed(chunk.row, 0)
        moved = product(-(from_start * solved.wait()).to(self._element), chunk.read_keys[0], decayed)
        self._finish(moved, solved.wait().to(self._element), values)

    def _gradient_step(self, chunk: Chunk, d_output: Tile) -> None:
        product, transition = self._products, self._parts[0]
        rounded = transition.to(self._element)
        recalled, read = product(rounded, chunk.read_keys[0].T), product(rounded, chunk.queries[0].T)
        recalled.wait(), read.wait()
        decays = self._token_decays(chunk.row)
        from_start, to_end = decays.from_start(), decays.to_end()
        errors = (from_start * recalled.wait()).to(self._element)
        solved = self._solve(errors, chunk.solver.T, chunk.remainder.T)
        from_state, decayed = from_start * read.wait(), self._decayed(chunk.row, 0)
        decays.close()
        output = product(-solved.wait().to(self._element), chunk.scores.T, from_state)
        moved = product(-(to_end * solved.wait()).to(self._element), chunk.write_keys[0], decayed)
        self._finish(moved, output.wait().to(self._element), d_output)

    def _finish(self, moved: Product, weights: Expr, values: Tile) -> None:
        written = self._products(weights, values, self._written)
        self._parts[0].set(moved.wait())
        self._written.set(written.wait())

    def store(self, states: Value, v_first: bool, number: Expr) -> None:
        """As the state [Z; M], whose last rows are M. Its transpose is at hand, so it must be K first."""
        assert not v_first
        first_of_m = states.type.shape[3] - states.type.shape[2]
        for column, tile in ((0, self._written), (first_of_m, self._parts[0])):
            place = number, self.slice.head, self.slice.value, column
            self._buffer(states).box(place, [1, 1, *tile.shape]).store(tile)
