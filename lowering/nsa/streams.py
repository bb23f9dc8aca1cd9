"""The rings through which tiles of keys, or of queries, stream."""

from trilith.dialect.layout import Shape
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr
from trilith.language.tiles import Box, Ring, Shared, transpose


def stream(depth: int, shape: Shape, element: ir.Type) -> Ring:
    """With a depth of 0 each tile is fetched when it is needed, and so never waits in registers beside the last."""
    return Ring(depth, shape, element) if depth else _LateRing(1, shape, element)


def transposed(tile: Expr | Shared) -> Expr | Shared:
    return tile.T if isinstance(tile, Shared) else transpose(tile)


class _LateRing(Ring):
    def fill(self, box: Box, shape: Shape | None = None) -> None:
        with self.produce(shape) as slot:
            slot.store(box.load(slot.shape))  # Only a producer that is one copy is run ahead.
