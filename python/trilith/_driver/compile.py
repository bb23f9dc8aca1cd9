"""`trilith.compile`."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from trilith._runtime import Program, current_target, program_from_ir
from trilith._runtime.mixed import UnknownLaunchesError
from trilith._torch.checks import mismatch, tensor
from trilith._torch.gradients import CheckedKernels
from trilith.dialect.formats import ORDINARY, may_be_graph
from trilith.dialect.targets import TARGETS, find_target


def compile(
    source: Callable[..., Any] | ExportedProgram | str | bytes | os.PathLike[str],
    *example_inputs: Tensor,
    target: str | None = None,
    ordinary: str = "torch",
) -> Program:
    """Compiles a function, a module, an exported program or MLIR into one program.

    trilith compiles its own ops, and any others run as PyTorch's. If an argument or a weight needs a gradient,
    autograd records the call, and the backward kernels are compiled when they are first needed.

    Args:
        source: a callable that takes and returns tensors; an `ExportedProgram`; or MLIR, of any stage or from
            torch-mlir, as text, as bytecode or as the `Path` of a file that holds either.
        example_inputs: the callable's arguments. Only their shapes, strides and dtypes matter, so meta tensors will
            do. Batch and sequence lengths stay dynamic unless the callable branches on one or takes its value.
            Tensors that it gets from elsewhere, such as a module's weights, are followed. For the other
            sources the examples are optional, and are checked against the program.
        target: "sm_90a", "sm_80", "sm_75", "gfx950" or "gfx950-portable". By default, the one that the MLIR names, or
            else the one that an op would use for the examples.
        ordinary: "torch", or "iree" to have IREE compile the ops that are not trilith's.
    """
    if ordinary not in ORDINARY:
        raise ValueError(mismatch("ordinary", repr(ordinary), " or ".join(map(repr, ORDINARY))))
    examples = [tensor(f"example_inputs[{number}]", each) for number, each in enumerate(example_inputs)]
    default = None
    if target is not None:
        target = find_target(target).name
    elif examples and not examples[0].is_meta:
        default = current_target(examples[0].device)
    if isinstance(source, str | bytes | os.PathLike):
        program = _compile_ir(*_read(source), target, default, ordinary)
    elif isinstance(source, ExportedProgram):
        from trilith._driver.graphs.sources import compile_exported

        program = compile_exported(source, _known(target or default), ordinary)
    elif callable(source):
        from trilith._driver.tracing import compile_function  # Symbolic shapes are slow to import.

        return compile_function(source, examples, _known(target or default), ordinary)
    else:
        expected = "MLIR text or bytecode, a path, a function, an nn.Module or an ExportedProgram"
        raise TypeError(mismatch("source", type(source).__name__, expected))
    if examples:
        with suppress(UnknownLaunchesError):
            program.launches(*examples)
    return program


def _compile_ir(source: str | bytes, filename: str, target: str | None, default: str | None, ordinary: str) -> Program:
    if may_be_graph(source):
        from trilith._driver.graphs.sources import compile_source

        return compile_source(source, filename, target, default, ordinary)
    # The parser reports where a byte that is not UTF-8 stands.
    text = source if isinstance(source, str) else source.decode(errors="surrogateescape")
    return CheckedKernels(program_from_ir(text, target, filename, default)._lowered)


def _read(source: str | bytes | os.PathLike[str]) -> tuple[str | bytes, str]:
    """The IR, and the name that diagnostics should give it."""
    if isinstance(source, os.PathLike):
        return Path(source).read_bytes(), os.fspath(source)
    if isinstance(source, str) and "\n" not in source and (source.endswith(".mlir") or os.path.isfile(source)):
        raise ValueError(mismatch("source", f"the file name {source!r}", f"MLIR text, or pathlib.Path({source!r})"))
    return source, "<input>"


def _known(target: str | None) -> str:
    if target is None:
        raise ValueError(mismatch("target", None, f"one of {', '.join(TARGETS)}, since no example is on a GPU"))
    return target
