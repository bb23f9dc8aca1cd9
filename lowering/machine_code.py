"""From the llvm stage to what a driver loads."""

from dataclasses import dataclass, field
from functools import lru_cache

from trilith.dialect.context import mlir_context
from trilith.dialect.definition import InvalidError, require
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, target_of
from trilith.dialect.targets import ALL_TARGETS
from trilith.lowering.llvm.backend import MachineCode
from trilith.lowering.llvm.export import export
from trilith.lowering.simt_to_llvm import DEVICE_MODULE, backend_of
from trilith.passes.base import Pass, PassError, run_passes

__all__ = ["MachineCode", "assemble"]


def assemble(module: ir.Operation) -> list[MachineCode]:
    """Compiles each kernel of an llvm-stage module alone. What cannot be compiled raises ir.MLIRError."""
    step = _Assemble()
    with mlir_context():
        run_passes(module.operation, [step], verify=False)
    return step.kernels


@dataclass(frozen=True)
class _Assemble(Pass):
    """A pass only so that its failures become diagnostics like any other's. It leaves the module as it is."""

    name = "assemble"
    kernels: list[MachineCode] = field(default_factory=list)

    def run(self, module: ir.Operation) -> None:
        target = target_of(module)
        backend = backend_of(target)
        symbols = ir.SymbolTable(module)
        found = DEVICE_MODULE in symbols and name_of(symbols[DEVICE_MODULE]) == "builtin.module"
        require(found, f"needs the kernels in a nested 'module @{DEVICE_MODULE}', as simt-to-llvm leaves them")
        for op in symbols[DEVICE_MODULE].regions[0].blocks[0].operations:
            if name_of(op) == "llvm.mlir.global":
                continue
            if name_of(op) != "llvm.func":
                raise PassError(op, "does not belong among the kernels and their shared memory")
            source = export(op, target, backend)
            try:
                self.kernels.append(_generate(target.name, op.attributes["sym_name"].value, source))
            except InvalidError as error:
                raise PassError(op, str(error)) from None


@lru_cache(maxsize=32)
def _generate(target: str, name: str, source: str) -> MachineCode:
    """Programs share kernels: training has those of inference, and a tuner's candidate changes one at a time."""
    return backend_of(ALL_TARGETS[target]).generate(name, source)
