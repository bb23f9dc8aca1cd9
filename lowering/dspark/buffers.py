"""Host-side views and workspaces."""

from math import prod

from trilith.dialect import plan
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr
from trilith.lowering.host import allocate, memref_type, size


def reshaped(buffer: Value, like: ir.Type) -> Value:
    """A view with the same first axis, which alone may be dynamic."""
    return plan.Reshape(buffer, [size(buffer, 0).value] * like.is_dynamic_dim(0), memref_type(like)).result


def as_column(buffer: Value) -> Value:
    """A matrix with one element in each row, from which a kernel can gather single elements."""
    return as_matrix(buffer, 1)


def as_matrix(buffer: Value, width: int) -> Value:
    """`width` must divide the last axis."""
    *outer, last = (size(buffer, axis) for axis in range(buffer.type.rank))
    count = prod(outer, start=last // width)
    return plan.Reshape(buffer, [count.value], memref_type(tensor_type([None, width], buffer.type.element_type))).result


def workspace(element: ir.Type, count: Expr, *sizes: int) -> Value:
    return allocate(tensor_type([None, *sizes], element), [count])
