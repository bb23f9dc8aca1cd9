"""From a workgroup's program on tiles to one thread's program on vectors. Each tile op has one rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from trilith.dialect import tile
from trilith.dialect.mlir import ir
from trilith.dialect.structure import outer_ops_of
from trilith.lowering.simt import (  # noqa: F401
    compute,
    copies,
    flags,
    global_memory,
    matrix,
    shared_memory,
    synchronization,
)
from trilith.lowering.simt.arguments import Assumptions, Convention, equal_numbers
from trilith.lowering.simt.equal_sizes import equal_sizes
from trilith.lowering.simt.structure import lower_kernel, lower_launch
from trilith.passes.base import Pass, mark_stage
from trilith.passes.rewriting import erase


@dataclass(frozen=True)
class TileToSimt(Pass):
    """Expands scheduled tile kernels to per-thread code, and their launches to the plan dialect."""

    name = "tile-to-simt"

    def run(self, module: ir.Operation) -> None:
        names = [kernel.sym_name for kernel in outer_ops_of(module, tile.Kernel)]
        lower_launches(module, dict(zip(names, lower_kernels(module, assumptions_of(module)), strict=True)))


def assumptions_of(module: ir.Operation) -> list[Assumptions]:
    launches = outer_ops_of(module, tile.Launch)
    repeated = {first.kernel for first, second in pairwise(launches) if first.kernel == second.kernel}
    sizes = equal_sizes(launches)
    return [
        Assumptions(equal_numbers(kernel, sizes), kernel.sym_name in repeated)
        for kernel in outer_ops_of(module, tile.Kernel)
    ]


def lower_kernels(module: ir.Operation, assumptions: Sequence[Assumptions]) -> list[Convention]:
    kernels = outer_ops_of(module, tile.Kernel)
    conventions = list(map(lower_kernel, kernels, assumptions))
    erase(kernels)
    return conventions


def lower_launches(module: ir.Operation, conventions: Mapping[str, Convention]) -> None:
    launches = outer_ops_of(module, tile.Launch)
    for launch in launches:
        lower_launch(launch, conventions[launch.kernel])
    erase(launches)
    mark_stage(module, "simt")
