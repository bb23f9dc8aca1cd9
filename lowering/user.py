"""Inlines a user's program, so that its kernels and launches stand among those of the ops beside it."""

from typing import Any

from trilith.dialect import plan, tile, user
from trilith.dialect.definition import Value
from trilith.dialect.donation import is_donated
from trilith.dialect.function import argument_names, function_of
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import parse_module
from trilith.dialect.structure import STAGE_ATTRIBUTE, ops_of
from trilith.lowering.donation import claim
from trilith.lowering.host import Host, memref_type, runtime_assert, size
from trilith.lowering.products import warp_multiplier
from trilith.lowering.rules import lowers
from trilith.passes.base import PassError
from trilith.passes.rewriting import blocks_of, clone, terminator


@lowers(user.Call)
def inline(op: user.Call, host: Host) -> list[Value]:
    module = parse_module(op.source, "<source>")
    block = _callee(op, module)
    names, mapping = argument_names(function_of(module)), {}
    for name, argument, tensor in zip(names, block.arguments, op.tensors, strict=True):
        mapping[argument] = _viewed(tensor, argument.type, name)
    updated = [claim(op, op.tensors[number], names[number], host) for number in op.updated]
    for product in ops_of(module, tile.Mma):  # All else in a user's kernel is the same for every target.
        product.instruction = warp_multiplier(host.target, product.a.type.element_type).instruction
    *body, returned = block.operations
    for each in body:
        copy = clone(each, mapping)
        if isinstance(each, tile.Launch):
            copy.attributes["kernel"] = ir.FlatSymbolRefAttr.get(host.adopt(each.callee()))
    pairs = enumerate(zip(returned.operands, op.outputs, strict=False))
    return [*(_viewed(mapping[own], memref_type(given.type), f"result {n}") for n, (own, given) in pairs), *updated]


def _callee(op: user.Call, module: ir.Operation) -> Any:
    """The body of the module's function."""
    function, staged = function_of(module), STAGE_ATTRIBUTE in module.attributes
    if staged and module.attributes[STAGE_ATTRIBUTE] == ir.StringAttr.get("tile") and function is not None:
        for block in blocks_of(function)[:1]:
            written = [each for each in block.arguments if is_donated(each)]
            own = _kinds(block.arguments), _kinds([*terminator(block).operands, *written])
            if own == (_kinds(op.tensors), _kinds(op.outputs)) and tuple(x.arg_number for x in written) == op.updated:
                return block
    raise PassError(op, "needs a 'source' of the tile stage, whose function has its operands, updates and results")


def _kinds(values: Any) -> list[object]:
    return [isinstance(each.type, ir.ShapedType) and (each.type.rank, each.type.element_type) for each in values]


def _viewed(buffer: Value, type_: ir.Type, name: str) -> Value:
    """The same buffer, as a type that may know more of its sizes, or fewer."""
    if buffer.type == type_:
        return buffer
    for axis, extent in enumerate(type_.shape):
        if not type_.is_dynamic_dim(axis) and buffer.type.shape[axis] != extent:
            runtime_assert(size(buffer, axis) == extent, f"{name}: expected {extent} elements along axis {axis}")
    sizes = [size(buffer, axis).value for axis in range(type_.rank) if type_.is_dynamic_dim(axis)]
    return plan.Reshape(buffer, sizes, type_).result
