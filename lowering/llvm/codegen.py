"""LLVM's optimiser and code generators, through llvmlite, which takes its own lock around every call."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from trilith.dialect.definition import InvalidError


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def has_llvm_20() -> bool:
    """True with llvmlite 0.47. Its later releases have LLVM 22."""
    return bool(_llvm().llvm_version_info[0] == 20)


@dataclass(frozen=True)
class Optimised:
    """Code generation changes a module, so each output is made from a copy."""

    machine: Any
    module: Any

    def assembly(self) -> str:
        with self.module.clone() as copy:
            return str(self.machine.emit_assembly(copy))

    def object_file(self) -> bytes:
        with self.module.clone() as copy:
            return bytes(self.machine.emit_object(copy))


@contextmanager
def optimise(source: str, triple: str, cpu: str, features: str = "", reloc: str = "default") -> Iterator[Optimised]:
    llvm = _llvm()
    target = llvm.Target.from_triple(triple)
    machine = target.create_target_machine(cpu=cpu, features=features, opt=3, reloc=reloc, codemodel="default")
    with machine, llvm.create_context() as context, _parse(source, context) as module:
        module.triple = triple
        module.data_layout = str(machine.target_data)
        _verify(module)
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
        yield Optimised(machine, module)


def _parse(source: str, context: Any) -> Any:
    try:
        return _llvm().parse_assembly(source, context)
    except RuntimeError as error:
        raise InvalidError(f"is beyond the LLVM of llvmlite: {error}") from None


def _verify(module: Any) -> None:
    try:
        module.verify()
    except RuntimeError as error:
        raise InvalidError(f"is not valid LLVM IR: {error}") from None
    # An intrinsic that this LLVM does not know parses as an ordinary function, without an intrinsic's attributes.
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            raise InvalidError(f"uses the undefined symbol '{function.name}'")
