"""From a workgroup's program on tiles to one thread's program on vectors. Each tile op has one rule."""

from dataclasses import dataclass
from itertools import pairwise

from trilith.dialect import tile
from trilith.dialect.mlir import ir
from trilith.dialect.structure import outer_ops_of
from trilith.lowering.simt import compute, copies, global_memory, matrix, shared_memory, synchronization  # noqa: F401
from trilith.lowering.simt.structure import lower_kernel, lower_launch
from trilith.passes.base import Pass, mark_stage
from trilith.passes.rewriting import erase


@dataclass(frozen=True)
class TileToSimt(Pass):
    """Expands scheduled tile kernels to per-thread code, and their launches to the plan dialect."""

    name = "tile-to-simt"

    def run(self, module: ir.Operation) -> None:
        kernels, launches = outer_ops_of(module, tile.Kernel), outer_ops_of(module, tile.Launch)
        repeated = {first.kernel for first, second in pairwise(launches) if first.kernel == second.kernel}
        signatures = {}
        for kernel in kernels:
            own = [launch for launch in launches if launch.kernel == kernel.sym_name]
            signatures[kernel.sym_name] = lower_kernel(kernel, own, kernel.sym_name in repeated)
        for launch in launches:
            lower_launch(launch, signatures[launch.kernel])
        erase([*kernels, *launches])
        mark_stage(module, "simt")
