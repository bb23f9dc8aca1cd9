"""Layout inference: `propagation` chooses a layout for each tile, and `application` writes the choice into the IR.

`swizzles` then fits each shared tile to the accesses that it has been given.
"""

from dataclasses import dataclass

from trilith.dialect import tile
from trilith.dialect.mlir import ir
from trilith.dialect.structure import outer_ops_of
from trilith.passes.base import Pass
from trilith.passes.tile.infer_layouts.application import apply_layouts
from trilith.passes.tile.infer_layouts.propagation import Propagation
from trilith.passes.tile.infer_layouts.swizzles import fit_swizzles


@dataclass(frozen=True)
class InferLayouts(Pass):
    """Gives every tile a layout, spreading outwards from the matrix products, and moves data where two disagree."""

    name = "tile-infer-layouts"

    def run(self, module: ir.Operation) -> None:
        for kernel in outer_ops_of(module, tile.Kernel):
            apply_layouts(kernel, Propagation(kernel))
            fit_swizzles(kernel)
