"""Finds composite ops in what plain PyTorch leaves in a graph."""

from dataclasses import dataclass

from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, walk
from trilith.passes.base import Pass
from trilith.passes.dspark.raise_markov import raise_markov
from trilith.passes.nsa.raise_window import raise_window
from trilith.passes.raising import erase_unused, join_composites

# By the op at a pattern's heart. Each function gives the op whose result it has replaced, or None.
_PATTERNS = {
    "torch.aten.add.Tensor": raise_markov,
    "torch.aten.addmm": raise_markov,
    "torch.aten.linear": raise_markov,
    "torch.aten.bmm": raise_window,
    "torch.aten.scaled_dot_product_attention": raise_window,
}


@dataclass(frozen=True)
class RaisePatterns(Pass):
    """Raises gather + matmul + add (+ argmax) to DSpark's ops, and sliding-window attention to nsa.window_attention.

    What comes close to a pattern, but might compute something else, is left as it is.
    """

    name = "torch-raise-patterns"

    def run(self, module: ir.Operation) -> None:
        replaced = []
        for op in [op for op in walk(module) if name_of(op) in _PATTERNS]:
            with op.location:
                last = _PATTERNS[name_of(op)](op)
            replaced += [] if last is None else [last]
        erase_unused(replaced)
        join_composites(module)
