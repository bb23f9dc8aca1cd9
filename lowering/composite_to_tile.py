"""From composite ops on tensors to tile kernels, and a host function on buffers that launches them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trilith.dialect.composite import Composite, size_of
from trilith.dialect.definition import Value, require
from trilith.dialect.families import FAMILIES
from trilith.dialect.mlir import ir
from trilith.dialect.naming import complete_names, named, value_name
from trilith.dialect.scalars import MMA_TYPES, element_of
from trilith.dialect.strides import argument_type
from trilith.dialect.structure import STAGE_ATTRIBUTE, TARGET_ATTRIBUTE, emit, name_of, producer
from trilith.dialect.targets import ALL_TARGETS
from trilith.lowering.choices import OVERRIDES_ATTRIBUTE, choosing
from trilith.lowering.grad import copy_of
from trilith.lowering.host import Host, runtime_assert, size
from trilith.lowering.rules import rule_for
from trilith.passes.base import Pass, PassError


@dataclass(frozen=True)
class CompositeToTile(Pass):
    """Replaces each primitive op by its kernels, written with the schedule that suits the target and the shapes."""

    name = "composite-to-tile"

    target: str = "sm_90a"

    def run(self, module: ir.Operation) -> None:
        require(self.target in ALL_TARGETS, f"takes a target among {', '.join(ALL_TARGETS)}, found '{self.target}'")
        module.attributes[TARGET_ATTRIBUTE] = ir.StringAttr.get(self.target)
        complete_names(module)
        for op in list(module.regions[0].blocks[0].operations):
            if name_of(op) == "func.func":
                _lower_function(op)
        if OVERRIDES_ATTRIBUTE in module.attributes:
            del module.attributes[OVERRIDES_ATTRIBUTE]
        module.attributes[STAGE_ATTRIBUTE] = ir.StringAttr.get("tile")


def _lower_function(function: Any) -> None:
    if len(function.regions[0].blocks) != 1:
        raise PassError(function, "must have a body of one block")
    host, block = Host(function), function.regions[0].blocks[0]
    for argument in block.arguments:
        if isinstance(argument.type, ir.RankedTensorType):
            argument.set_type(argument_type(argument))
    *ops, returned = block.operations
    for op in ops:
        if name_of(op).startswith("arith.") and not isinstance(op.results[0].type, ir.ShapedType):
            continue
        with ir.InsertionPoint(op), named(op.location, ""), choosing(op, function.operation.parent):
            for old, new in zip(op.results, _lower_op(op, host), strict=True):
                old.replace_all_uses_with(new)
                if (made := producer(new)) is not None and name_of(made) == "memref.alloc" and not value_name(new):
                    made.location = named(made.location, value_name(old))
        op.operation.erase()
    _keep_results_apart(returned, host)
    inputs, results = ([value.type for value in values] for values in (block.arguments, returned.operands))
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))


def _keep_results_apart(returned: ir.OpView, host: Host) -> None:
    """Equal ops have been merged, but a caller may write to one of their results."""
    results = list(returned.operands)
    for number, value in enumerate(results):
        if value in results[:number] and isinstance(value.type, ir.MemRefType) and producer(value) is not None:
            with ir.InsertionPoint(returned), returned.location:
                returned.operands[number] = copy_of(value, host)


def _lower_op(op: Any, host: Host) -> Sequence[Value]:
    if name_of(op) == "tensor.dim":
        return list(emit("memref.dim", list(op.operands), [ir.IndexType.get()]).results)
    if (rule := rule_for(op)) is None:
        listed = f"{', '.join(FAMILIES[:-1])} and {FAMILIES[-1]}"
        raise PassError(op, f"has no kernel: only the primitive ops of the {listed} dialects have")
    for operand in op.operands:
        element = str(element_of(operand.type))
        if element in MMA_TYPES and element not in host.target.half_types:
            expected = " or ".join((*host.target.half_types, "f32"))
            raise PassError(op, f"has an operand of {element}, and {host.target.name} takes {expected}")
    _check_sizes(op)
    return rule(op, host)


def _check_sizes(op: Composite) -> None:
    """What the verifier could not compare is compared at each call."""
    for dimension, ((first, first_axis, first_name), *others) in op.dimensions().items():
        for value, axis, name in others:
            if size_of(value, axis) is None or size_of(first, first_axis) is None:
                same = size(value, axis) == size(first, first_axis)
                runtime_assert(same, f"'{name}' of {name_of(op)} must have the {dimension} of '{first_name}'")
