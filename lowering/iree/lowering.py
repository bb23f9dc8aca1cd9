"""Lowers a part of ordinary ops to what IREE compiles: linalg on tensors, with the caller's memory for its results."""

import re
from typing import Any, NamedTuple

from trilith.dialect.errors import CompileError, Diagnostic, diagnostics_of
from trilith.dialect.function import body_of, function_of, retype
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import diagnostic_at, located_errors
from trilith.dialect.printing import with_relative_paths
from trilith.dialect.structure import name_of, walk
from trilith.dialect.torch import dtype_of, is_tensor, operands_of, type_of
from trilith.lowering.iree.overwriting import overwritten_arguments, separate_sources
from trilith.lowering.iree.refusals import NEITHER, refusal
from trilith.lowering.iree.repairs import (
    lower_dynamic_views,
    match_scattered_counts,
    widen_sums,
    wrap_scattered_indices,
)
from trilith.lowering.iree.sizes import plan_of
from trilith.passes.base import run_passes
from trilith.passes.rewriting import terminator

_ILLEGAL = re.compile(r"failed to legalize operation '([^']+)'")
_INDEXING = ("torch.aten.index.", "torch.aten.index_put", "torch.aten._index_put_impl", "torch.aten._unsafe_index")


class Lowered(NamedTuple):
    text: str  # for IREE
    plan: ir.Operation  # a host function that checks the arguments' sizes and allocates the results, as bytes
    taken: list[str]  # torch's dtypes of the arguments
    given: list[str]  # and of the results


def lower_ordinary(module: ir.Operation) -> Lowered:
    *ops, returned = body_of(module).operations
    for op in ops:
        op.location = ir.Location.name(name_of(op), op.location)
        _check(op)
    taken = [dtype_of("an operand", each) for each in body_of(module).arguments]
    given = [dtype_of("a result", each) for each in returned.operands]
    try:
        with located_errors():
            widen_sums(module)
            wrap_scattered_indices(module)
            run_passes(module, ["torchdynamo-export-to-torch-backend-pipeline"])
            lower_dynamic_views(module)
            run_passes(module, ["torch-backend-to-linalg-on-tensors-backend-pipeline"])
    except CompileError as error:
        raise _explained(error, module) from None
    for op in walk(module):
        if name_of(op) == "ml_program.global_load":
            reason = "it draws random numbers, which IREE would not take from torch's generator"
            raise refusal(op, reason)
    match_scattered_counts(module)
    plan = plan_of(module, overwritten_arguments(module))
    _store_results(module)
    separate_sources(module)
    return Lowered(_print(module), plan, taken, given)


def _print(module: ir.Operation) -> str:
    """IREE has another version of torch-mlir's scatter, with which ours agrees only in the generic form."""
    generic = any(name_of(op) == "tm_tensor.scatter" for op in walk(module))
    return with_relative_paths(module.get_asm(print_generic_op_form=generic, enable_debug_info=True))


def _check(op: Any) -> None:
    for each in (op, *walk(op)):
        if name_of(each) in ("torch.operator", "func.call"):
            name = each.attributes["name" if "name" in each.attributes else "callee"].value
            raise CompileError(diagnostic_at(each.location, f"'{name}' {NEITHER}"))
        if name_of(each).startswith(_INDEXING):
            _check_indices(each)


def _check_indices(op: Any) -> None:
    for index in filter(None, map(type_of, operands_of(op.operands[1], "prim.ListConstruct"))):
        if index.element in ("i1", "ui8"):  # torch-mlir's lowering of it may never end.
            raise refusal(op, "the size of what a boolean index selects depends on its values, so use torch.where")
        if "index_put" in name_of(op) and len(index.sizes) > 1 and None in index.sizes:  # It would write wrong values.
            raise refusal(op, "an index of dynamic size must have one axis, so flatten it and the values")


def _explained(error: CompileError, module: ir.Operation) -> CompileError:
    """The constants of an op that was not lowered stay behind with it, and torch-mlir may blame them in its place."""
    causes = [each for each in diagnostics_of(error) if "operation 'torch.constant." not in each.message]
    if causes:
        return CompileError(*map(_reworded, causes))
    left = (op for op in walk(module) if name_of(op).startswith("torch.aten.") and any(map(is_tensor, op.results)))
    op = next(left, None)
    return error if op is None else refusal(op, "torch-mlir does not lower this use of it")


def _reworded(diagnostic: Diagnostic) -> Diagnostic:
    found = _ILLEGAL.match(diagnostic.message)
    return diagnostic._replace(message=f"'{found[1]}' {NEITHER}") if found else diagnostic


def _store_results(module: ir.Operation) -> None:
    """Results then lie in torch's memory. IREE cannot hand over its own, and would free it out of torch's order."""
    block = body_of(module)
    marks = [ir.DictAttr.get({})] * len(block.arguments)
    for number, result in enumerate(terminator(block).operands):
        block.add_argument(result.type, result.location)
        marks.append(ir.DictAttr.get({"iree.abi.output": ir.IntegerAttr.get(ir.IndexType.get(), number)}))
    retype(module)
    function_of(module).attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
