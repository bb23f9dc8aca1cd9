"""The arithmetic of one token. Each row is a [1, channels] tile of f32, and a window lists rows, oldest first."""

from collections.abc import Sequence

from trilith.dialect import kda
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.dialect.tile.types import element_type
from trilith.language.arithmetic import Expr, Operand, Variable, fma, sigmoid
from trilith.language.tiles import Box, concat, full, part, stripe, transpose
from trilith.lowering.host import KernelScope


def rows_of(tile: Expr, count: int | None = None) -> list[Expr]:
    """All of a tile's rows, or the first `count`."""
    (height, width), tile = tile.shape, stripe(tile)
    return [part(tile, (row, 0), (1, width)).to(f32()) for row in range(height if count is None else count)]


def store_rows(rows: Sequence[Expr], box: Box, across: bool = False) -> None:
    """`across` makes them the columns of the box."""
    padding = [full((1, rows[0].shape[1]), 0.0)] * (next_power_of_two(len(rows)) - len(rows))
    tile = stripe(concat([*rows, *padding], 0)).to(element_type(box.value))
    box.store(transpose(tile) if across else tile)


def advance(window: Sequence[Variable], rows: Sequence[Expr]) -> None:
    """Appends the rows, and drops as many of the oldest."""
    for place, row in zip(window, [*(each.snapshot() for each in window), *rows][len(rows) :], strict=True):
        place.set(row)


def weighted(weights: Sequence[Expr], rows: Sequence[Expr], addend: Expr | None = None) -> Expr:
    for weight, row in zip(weights, rows, strict=True):
        addend = weight * row if addend is None else fma(weight, row, addend)
    assert addend is not None
    return addend


def _through_silu(dy: Expr, z: Expr) -> Expr:
    opening = sigmoid(z)
    return dy * opening * fma(z, 1.0 - opening, 1.0)


class Taps:
    """The weights and the bias of `width` channels, from `channel` on."""

    def __init__(self, kernel: KernelScope, op: kda.Convolving, channel: Operand, width: int) -> None:
        self.count, self._silu = op.weight.type.shape[1], op.silu
        tile = kernel.buffer(op.weight).box([channel, 0], [width, next_power_of_two(self.count)]).load()
        self.weights = rows_of(transpose(tile), self.count)
        self._bias = None if op.bias is None else kernel.buffer(op.bias).box([channel], [width]).load().to(f32())

    def output(self, inputs: Sequence[Expr]) -> Expr:
        """At the last of the inputs."""
        z = self._sum(inputs)
        return z * sigmoid(z) if self._silu else z

    def gradients(self, dy: Sequence[Expr], inputs: Sequence[Expr]) -> list[Expr]:
        """Of the sums behind the last outputs, from those of the outputs."""
        if not self._silu:
            return list(dy)
        return [_through_silu(each, self._sum(inputs[row : row + self.count])) for row, each in enumerate(dy)]

    def _sum(self, inputs: Sequence[Expr]) -> Expr:
        return weighted(self.weights, inputs[-self.count :], self._bias)
