"""Lowering a module kernel by kernel, so that each can be cached by its own IR and compiled in any process.

`split` moves each kernel to a module of its own, and leaves a declaration with the host's function. All that a kernel
takes from its launches, and all that they take from it, goes beside the IR as JSON values. `link` gives the
module that `pipeline.lower` would have made.
"""

import base64
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trilith.dialect import simt, tile
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dialect.packing import pack, unpack
from trilith.dialect.parsing import located_errors, parse_verified
from trilith.dialect.structure import STAGE_ATTRIBUTE, TARGET_ATTRIBUTE, name_of
from trilith.lowering.pipeline import lower, run_stage, stage_of
from trilith.lowering.simt import assumptions_of, lower_kernels, lower_launches
from trilith.lowering.simt.arguments import Assumptions, Convention
from trilith.passes.base import Pass, mark_stage


def is_separable(module: ir.Operation) -> bool:
    """Whether it holds only tile kernels and their host. IR that starts lower is compiled whole."""
    names = {name_of(op) for op in _body(module).operations}
    return stage_of(module) in ("tile", "scheduled") and names <= {"tile.kernel", "func.func"}


def split(module: ir.Operation) -> list[str]:
    """The text of a module for each kernel. It names nothing else of the program, so programs share it."""
    texts = []
    for kernel in _kernels(module):
        own = ir.Module.create(kernel.location)
        for name in (STAGE_ATTRIBUTE, TARGET_ATTRIBUTE):
            own.operation.attributes[name] = module.attributes[name]
        _declare(kernel)
        own.body.append(kernel)
        # Only the generic form has the locations of a loop's arguments, which hold their names.
        texts.append(own.operation.get_asm(print_generic_op_form=True, enable_debug_info=True, assume_verified=True))
    return texts


def link(host: ir.Operation, modules: Sequence[str]) -> ir.Operation:
    """Puts the kernel of each packed module in the place of its declaration."""
    for declaration, packed in zip(_kernels(host), modules, strict=False):
        module = unpack(packed)
        _kernels(module)[0].operation.move_before(declaration)
        declaration.operation.erase()
    return host


def launch_assumptions(host: ir.Operation) -> list[Any]:
    return [asdict(each) for each in assumptions_of(host)]


def kernel_to_simt(text: str, assumptions: Any) -> dict[str, Any]:
    """One kernel at the scheduled and simt stages, and what `host_to_simt` needs of it."""
    with mlir_context(), located_errors():
        module = parse_verified(text)
        lower(module, "scheduled")
        scheduled, conventions = pack(module), []
        step = _Step(lambda module: conventions.extend(lower_kernels(module, [Assumptions(**assumptions)])))
        run_stage(module, [step, "cse"])
        mark_stage(module, "simt")
        stages = {"scheduled": scheduled, "simt": pack(module)}
        [kernel] = _kernels(module)
        name = kernel.sym_name
        _declare(kernel)
        kernel.operation.erase()
        return stages | {"name": name, "declaration": pack(module), "convention": asdict(conventions[0])}


def host_to_simt(host: ir.Operation, kernels: Sequence[Any]) -> None:
    """Takes a scheduled host to the simt stage, given what `kernel_to_simt` made of each of its kernels."""

    def run(module: ir.Operation) -> None:
        link(module, [each["declaration"] for each in kernels])
        lower_launches(module, {each["name"]: Convention.from_json(each["convention"]) for each in kernels})

    with located_errors():
        run_stage(host, [_Step(run), "cse"])


def machine_code(packed: str, aliases: Any) -> list[dict[str, Any]]:
    """Of each kernel in a module of the simt or llvm stage. `aliases` are those of the program's launches."""
    from trilith.lowering.machine_code import assemble
    from trilith.lowering.simt_to_llvm import lower_module

    with mlir_context(), located_errors():
        module = unpack(packed)
        if stage_of(module) == "simt":
            run_stage(module, [_Step(lambda module: lower_module(module, aliases))])
        return [vars(code) | {"image": base64.b64encode(code.image).decode()} for code in assemble(module)]


@dataclass(frozen=True)
class _Step(Pass):
    """A part of a pass, run as a pass so that its failures become diagnostics."""

    name = "kernel-by-kernel"
    function: Callable[[ir.Operation], None]

    def run(self, module: ir.Operation) -> None:
        self.function(module)


def _body(module: ir.Operation) -> ir.Block:
    return module.regions[0].blocks[0]


def _kernels(module: ir.Operation) -> list[Any]:
    return [op for op in _body(module).operations if isinstance(op, tile.Kernel | simt.Kernel)]


def _declare(kernel: Any) -> None:
    """Puts a copy with an empty body before it."""
    attributes, before = dict(kernel.attributes.items()), ir.InsertionPoint(kernel)
    declaration = ir.Operation.create(name_of(kernel), attributes=attributes, regions=1, loc=kernel.location, ip=before)
    declaration.regions[0].blocks.append(*kernel.body.blocks[0].arguments.types)
