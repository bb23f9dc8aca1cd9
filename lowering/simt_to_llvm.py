"""From `simt.kernel` ops to `llvm.func` ops."""

from collections.abc import Sequence
from dataclasses import dataclass

from trilith.dialect.definition import Value, written_by
from trilith.dialect.mlir import ir, skip_builders, upstream
from trilith.dialect.scalars import integer
from trilith.dialect.simt import GridWait, Kernel
from trilith.dialect.structure import STAGE_ATTRIBUTE, name_of, target_of, users
from trilith.dialect.targets import Target
from trilith.lowering.aliases import Aliases, aliases_of
from trilith.lowering.amd.backend import amd_backend
from trilith.lowering.llvm.backend import Backend
from trilith.lowering.llvm.builder import integer_attribute
from trilith.lowering.llvm.kernel import SHARED_ADDRESS_SPACE, SHARED_SUFFIX, KernelBuilder
from trilith.lowering.nvidia.backend import nvidia_backend
from trilith.passes.base import Pass, PassError

DEVICE_MODULE = "device"
_SHARED_ALIGNMENT = 1024


def backend_of(target: Target) -> Backend:
    return {"nvidia": nvidia_backend, "amd": amd_backend}[target.vendor](target)


@dataclass(frozen=True)
class SimtToLlvm(Pass):
    """Lowers each simt kernel to a function of `module @device`, in scalars and the target's instructions."""

    name = "simt-to-llvm"

    def run(self, module: ir.Operation) -> None:
        lower_module(module, aliases_of(module))


def lower_module(module: ir.Operation, aliases: Aliases) -> None:
    backend = backend_of(target_of(module))
    # An op built before its dialect is loaded has no room for its attributes, and crashes whoever reads them.
    module.context.get_dialect_descriptor(backend.dialect)
    skip_builders(backend.dialect)
    body = module.regions[0].blocks[0]
    kernels = []
    for op in body.operations:
        if isinstance(op, Kernel):
            kernels.append(op)
        elif name_of(op) == "func.func":
            if op.attributes["sym_name"].value == DEVICE_MODULE:
                raise PassError(
                    op, f"has the name '{DEVICE_MODULE}', which the llvm stage gives to its kernels' module"
                )
        else:
            raise PassError(op, "does not belong to the simt stage, which holds kernels and their plan")

    named = {"sym_name": ir.StringAttr.get(DEVICE_MODULE)}
    start = ir.InsertionPoint.at_block_begin(body)
    device = ir.Operation.create("builtin.module", attributes=named, regions=1, loc=module.location, ip=start)
    functions = device.regions[0].blocks.append()
    for kernel in kernels:
        with kernel.location:
            read_only = _read_only_buffers(kernel, aliases.get(kernel.sym_name, ()))
            _lower_kernel(kernel, backend, read_only, ir.InsertionPoint(functions))
    for kernel in kernels:
        kernel.erase()
    module.attributes[STAGE_ATTRIBUTE] = ir.StringAttr.get("llvm")


def _lower_kernel(kernel: Kernel, backend: Backend, read_only: frozenset[Value], at: ir.InsertionPoint) -> None:
    shared_symbol = kernel.sym_name + SHARED_SUFFIX
    shared = backend.declare_shared(kernel.shared_bytes) | {
        "sym_name": ir.StringAttr.get(shared_symbol),
        "addr_space": integer_attribute(SHARED_ADDRESS_SPACE),
        "alignment": ir.IntegerAttr.get(integer(64), _SHARED_ALIGNMENT),
    }
    ir.Operation.create("llvm.mlir.global", attributes=shared, regions=1, ip=at)

    source = kernel.body.blocks[0]
    types = list(source.arguments.types)
    signature = upstream("llvm").FunctionType.get(ir.Type.parse("!llvm.void"), types)
    attributes = backend.function_attributes(kernel) | {
        "sym_name": ir.StringAttr.get(kernel.sym_name),
        "function_type": ir.TypeAttr.get(signature),
    }
    function = ir.Operation.create("llvm.func", attributes=attributes, regions=1, ip=at)
    entry = function.regions[0].blocks.append(*types)
    builder = KernelBuilder(entry, backend.rules, backend.round_pair, kernel.threads, shared_symbol, read_only)
    builder.registers.set_pieces(source.arguments, list(entry.arguments))
    builder.lower(source)
    builder.effect("llvm.return")


def _read_only_buffers(kernel: Kernel, launches: Sequence[Sequence[int]]) -> frozenset[Value]:
    """The arguments whose memory the kernel does not store to, under that name or any other.

    A kernel that starts early has none: the grid before it may still be storing to any of them.
    """
    if any(isinstance(op, GridWait) for op in kernel.body.blocks[0].operations):
        return frozenset()
    arguments = list(kernel.body.blocks[0].arguments)
    written = {each for each in arguments if any(each in written_by(user) for user in users(each))}
    for launch in launches:
        passed = dict(zip(arguments, launch, strict=False))
        changed = {passed.get(argument) for argument in written}
        written |= {argument for argument, allocation in passed.items() if allocation in changed}
    return frozenset(arguments) - written
