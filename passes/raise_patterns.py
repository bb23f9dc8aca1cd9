"""Finds composite ops in what plain PyTorch leaves in a graph."""

from dataclasses import dataclass

from trilith.dialect.families import family_modules
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, walk
from trilith.passes.base import Pass
from trilith.passes.raising import erase_unused, join_composites

# By the op at a pattern's heart. Each function gives the op whose result it has replaced, or None.
_PATTERNS = {
    name: rule for each in family_modules("trilith.passes.{}.patterns") for name, rule in each.PATTERNS.items()
}


@dataclass(frozen=True)
class RaisePatterns(Pass):
    """Raises gather + matmul + add (+ argmax) to DSpark's ops, and sliding-window attention to nsa.window_attention.

    KDA whose gate was broadcast over the channels gets a gate of one channel.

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
