"""What both kinds of gate share in the work on one chunk of one value head."""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import bits_of
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, element_info, f32
from trilith.language.arithmetic import Expr, where
from trilith.language.tiles import (
    Shared,
    iota,
    pick,
)
from trilith.lowering.kda.backward import transforms
from trilith.lowering.kda.backward.pairs import NOTHING
from trilith.lowering.kda.backward.place import Place, Reader
from trilith.lowering.kda.backward.schedules import InputsSchedule
from trilith.lowering.kda.inputs import inverse_norm, inverse_norm_in_steps, strength
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit


class Chunk:
    """`results` has a buffer for each gradient. Unless the kernel `finishes` dq and dk, each value head has its own."""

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

    def store_shares(self, shares: dict[str, Expr], column: Expr) -> None:
        for name, share in shares.items():
            buffer = self._place.kernel.buffer(self._results[name])
            buffer.box([self._number, self._place.head, column], [1, 1, max(share.shape)]).store(share)

    def _strengths(self) -> Shared:
        return shared(strength(self._reader.scalars("beta"), self._op.beta_form))

    def _store_d_beta(self, d_strengths: Expr, strengths: Shared) -> None:
        d_beta = transforms.through_strength(d_strengths, strengths.load(), self._op.beta_form)
        self._place.scalars(self._results["beta"], CHUNK).store(d_beta.to(self._op.beta.type.element_type))

    @property
    def _staged(self) -> ir.Type:
        """The type in which dq and dk are turned. In f16 they are still in a unit, and might not fit."""
        element = self._schedule.pairs.element
        return element if self._schedule.rounds_early and not element_info(element).lacks_range else f32()

    def _rows_at_a_time(self, *elements: ir.Type) -> int:
        """Of tiles of these types, which pass through shared memory together."""
        fitting = self._schedule.staging_bytes // (self._channels * sum(map(element_bytes, elements)))
        return max(rows for rows in bits_of(2 * CHUNK - 1) if rows <= max(fitting, self._side))

    def _store_block(
        self,
        name: str,
        tile: Expr,
        row: int,
        column: Expr,
        rows: dict[str, Shared],
        norms: dict[str, Shared],
        unit: Unit,
    ) -> None:
        """Some rows of a gradient in `unit`, with a token in each row. `rows` and `norms` are from `_normalize`."""
        shape = tile.shape[0], self._channels
        if name in norms and self._finishes:
            normalized = rows[name].part((row, 0), shape).to(f32())
            tile = transforms.through_norm(tile.to(f32()), normalized, unit * norms[name].part((row, 0), (shape[0], 1)))
        else:
            tile = unit * tile
        result = self._results[name]
        self._place.box(result, column, shape, row).store(tile.to(result.type.element_type))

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


def sum_from_the_end(tile: Expr) -> Expr:
    """Running sums from right to left. The total less a running sum would let early tokens disturb later ones."""
    for width in bits_of(tile.shape[1] - 1):
        tile += where((iota((1, tile.shape[1]), 1) & width) == 0, pick(tile, 2 * width, width), NOTHING)
    return tile
