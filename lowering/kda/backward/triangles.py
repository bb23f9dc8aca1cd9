"""The gradients of a chunk's scores and overlaps, as the operands of the products over its pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, absolute, lift, where
from trilith.language.tiles import Shared, fold, iota, reduce, schedule_barrier
from trilith.lowering.kda.backward.schedules import PairSchedule
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit, magnitude, top_of_f16
from trilith.lowering.products import WARP_ROWS

_LEAST_UNIT = 2.0**-96  # in which what the states give stays finite


@dataclass(frozen=True)
class Triangle:
    """The gradient of one number for each pair, with a row for each later token."""

    below: Shared  # zero from the diagonal on
    diagonal: Shared | None  # one row

    @classmethod
    def of(cls, matrix: Expr, element: ir.Type, unit: Unit, strict: bool = False) -> "Triangle":
        below = shared((unit.inverse * _below_diagonal(matrix)).to(element))
        if strict:
            return cls(below, None)
        rows, columns = (iota((matrix.shape[0], matrix.shape[1]), axis) for axis in (0, 1))
        return cls(below, shared(unit.inverse * reduce(where(columns == rows, matrix.to(f32()), 0.0), "sum")).T)


def _below_diagonal(matrix: Expr) -> Expr:
    rows, columns = (iota((matrix.shape[0], matrix.shape[1]), axis) for axis in (0, 1))
    return where(columns < rows, matrix, 0.0)


@dataclass(frozen=True)
class Triangles:
    """In f16 the two share a unit, which takes them to its top."""

    d_scores: Triangle
    d_overlaps: Triangle
    stored_unit: Shared | None
    sizes: Sequence[Shared]  # of each row of the two, if the schedule is bounded

    @classmethod
    def of(
        cls, schedule: PairSchedule, d_scores: Expr, d_overlaps: Expr, strict: bool = False, decays: Expr | None = None
    ) -> "Triangles":
        """With `strict`, the overlaps have no diagonal. `decays` has a factor for each pair."""
        unit, element = Unit(), schedule.element
        if element_info(element).lacks_range:
            d_scores, d_overlaps = d_scores.to(f32()), d_overlaps.to(f32())
            sums = fold(absolute(_below_diagonal(d_scores)) + absolute(_below_diagonal(d_overlaps)), WARP_ROWS)
            size = reduce(reduce(shared(sums).load(), "max", 0), "max")
            unit = top_of_f16(where(size == 0.0, 1.0, size), _LEAST_UNIT)
        if decays is not None:
            d_scores, d_overlaps = d_scores * decays, d_overlaps * decays
            schedule_barrier(d_scores, d_overlaps)
        both = Triangle.of(d_scores, element, unit), Triangle.of(d_overlaps, element, unit, strict)
        return cls(
            *both,
            None if unit.value is None else shared(unit.value),
            [shared(magnitude(each.below.load())) for each in both if schedule.bounded],
        )

    @property
    def unit(self) -> Unit:
        """It is loaded at each use, and so takes no register in between."""
        return Unit(self.stored_unit.lookup(lift(0)) if self.stored_unit else None)
