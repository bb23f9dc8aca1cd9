"""Compiles MLIR of any stage, or a graph from torch-mlir, to a later stage, to machine code or to a program."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from trilith._cli.files import read_input, write_output
from trilith._cli.pass_names import UsageError
from trilith.dialect.context import mlir_context
from trilith.dialect.errors import CompileError
from trilith.dialect.formats import ORDINARY
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import diagnostic_at, located_errors, parse_module
from trilith.dialect.printing import print_module
from trilith.dialect.structure import TARGET_ATTRIBUTE
from trilith.dialect.targets import ALL_TARGETS
from trilith.dialect.torch import uses_torch
from trilith.lowering.machine_code import MachineCode, assemble
from trilith.lowering.nvidia.ptxas import run_ptxas
from trilith.lowering.pipeline import STAGES, choose_target, lower

_CODE = ("assembly", "binary")


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        if arguments.shapes is not None:
            from trilith._cli.fill_cache import fill_cache  # It needs torch, which is slow to import.

            return fill_cache(arguments, parser)
        _check(arguments)
        if arguments.emit == "program":
            _save(arguments)
        else:
            write_output(arguments.output, _compile(arguments))
    except (UsageError, OSError, RuntimeError) as error:  # A RuntimeError reports a tool that is missing or fails.
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except CompileError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("trilith compile", description=__doc__)
    option = parser.add_argument
    option("file", nargs="?", default="-", metavar="FILE", help="the input (default: standard input)")
    option("--target", choices=ALL_TARGETS, help="needed unless the IR names its target")
    option("--emit", choices=(*STAGES, *_CODE, "program"), default="assembly", help="(default: assembly)")
    option("--ordinary", choices=ORDINARY, default="torch", help="what runs a graph's other ops (default: torch)")
    option("--kernel", metavar="NAME", help="emit the assembly or binary of this kernel alone")
    option("--print-locations", action="store_true", help="print each op's location in emitted IR")
    option("--pretty", action="store_true", help="emit IR with named operands, as a view that does not parse")
    option("--shapes", metavar="FILE", help="fill the disk cache for the calls that this TOML file lists")
    option("-o", dest="output", default="-", metavar="FILE", help="the output (default: standard output)")
    return parser


def _check(arguments: argparse.Namespace) -> None:
    if arguments.kernel is not None and arguments.emit not in _CODE:
        raise UsageError(f"--kernel: found --emit={arguments.emit}, expected assembly or binary")
    if arguments.pretty and arguments.emit not in STAGES:
        raise UsageError(f"--pretty: found --emit={arguments.emit}, expected one of {', '.join(STAGES)}")
    if arguments.emit == "binary" and arguments.output == "-" and sys.stdout.isatty():
        raise UsageError("a binary is not for the terminal: name a file with -o")
    if arguments.emit == "program" and arguments.output == "-":
        raise UsageError("a program is saved to a file: name one with -o")


def _read(arguments: argparse.Namespace) -> tuple[ir.Operation, str]:
    """The module, and the target to compile it for."""
    module = parse_module(*read_input(arguments.file))
    if arguments.target is None and TARGET_ATTRIBUTE not in module.attributes:
        raise UsageError(f"the IR names no target, so --target is needed: one of {', '.join(ALL_TARGETS)}")
    if not any(block.operations for block in module.regions[0].blocks):
        raise CompileError(diagnostic_at(module.location, "found no op, expected a function to compile"))
    return module, choose_target(module, arguments.target)


def _save(arguments: argparse.Namespace) -> None:
    from trilith._driver.graphs.sources import compile_module  # Like all that concerns graphs, it imports torch.

    with mlir_context():
        program = compile_module(*_read(arguments), arguments.ordinary)
    try:
        program.save(arguments.output)
    except CompileError:
        raise
    except ValueError as error:
        raise UsageError(str(error)) from None


def _kernel_modules(module: ir.Operation, emit: str, ordinary: str) -> list[ir.Operation]:
    """A graph has one for each distinct part of composite ops. Its other parts are checked."""
    if not uses_torch(module):
        return [module]
    from trilith._driver.graphs.compiler import DistinctPart, raise_graph, split_graph
    from trilith.lowering.iree.lowering import lower_ordinary

    if emit == STAGES[0]:
        raise_graph(module)
        return [module]
    location = module.location
    parts = [part for part in split_graph(module, ordinary).parts if isinstance(part, DistinctPart)]
    for part in parts:
        if not part.is_composite:
            lower_ordinary(part.module)
    if not any(part.is_composite for part in parts):
        message = f"found only ordinary ops, which have no {emit} of trilith's: --emit program compiles them"
        raise CompileError(diagnostic_at(location, message))
    return [part.module for part in parts if part.is_composite]


def _compile(arguments: argparse.Namespace) -> str | bytes:
    with mlir_context(), located_errors():
        source, target = _read(arguments)
        modules = _kernel_modules(source, arguments.emit, arguments.ordinary)
        for module in modules:
            lower(module, arguments.emit if arguments.emit in STAGES else STAGES[-1], target)
        if arguments.emit in STAGES:
            printed = partial(print_module, locations=arguments.print_locations, pretty=arguments.pretty)
            return "// -----\n".join(map(printed, modules))
        kernels = _chosen([kernel for module in modules for kernel in assemble(module)], arguments.kernel)
    if arguments.emit == "assembly":
        return "\n".join(kernel.assembly for kernel in kernels)
    if len(kernels) != 1:
        raise UsageError(f"a binary holds one kernel, found {len(kernels)}: choose with --kernel ({_names(kernels)})")
    return run_ptxas(kernels[0].assembly, target).cubin if ALL_TARGETS[target].vendor == "nvidia" else kernels[0].image


def _chosen(kernels: Sequence[MachineCode], name: str | None) -> Sequence[MachineCode]:
    chosen = [kernel for kernel in kernels if name in (None, kernel.name)]
    if name is not None and not chosen:
        raise UsageError(f"--kernel: found {name!r}, expected one of {_names(kernels)}")
    return chosen


def _names(kernels: Sequence[MachineCode]) -> str:
    return ", ".join(kernel.name for kernel in kernels)
