"""From the composite IR of a function to that of the two programs which train it."""

from collections.abc import Sequence
from typing import Any

from trilith.dialect.context import mlir_context
from trilith.dialect.families import family_modules
from trilith.dialect.function import functions_of
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import located_errors, parse_module
from trilith.dialect.printing import print_module
from trilith.passes.base import run_passes
from trilith.passes.differentiate import DIFFERENTIABLE, GRADIENTS, SAVED, Differentiate


def derive(source: str, arguments: Sequence[int], results: Sequence[int]) -> list[Any]:
    """The text of the forward and of the backward function, and the three lists of positions that the latter states.

    What a family fuses before differentiation stays fused in both.
    """
    pipelines = family_modules("trilith.passes.{}.pipeline")
    fusions = [step for each in pipelines for step in getattr(each, "BEFORE_DIFFERENTIATION", ())]
    with mlir_context(), located_errors():
        module = parse_module(source)
        run_passes(module, [*fusions, Differentiate(",".join(map(str, arguments)), ",".join(map(str, results)))])
        stated = functions_of(module)[1].attributes
        positions = [list(stated[name]) for name in (SAVED, DIFFERENTIABLE, GRADIENTS)]
        return [_print_without(module, 1), _print_without(module, 0), *positions]


def _print_without(module: ir.Operation, function: int) -> str:
    half = module.clone(ip=False).operation
    functions_of(half)[function].erase()
    return print_module(half, locations=False)
