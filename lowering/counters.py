"""Buffers of i32, in which kernels count and keep tables."""

from math import prod

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, ceil_div
from trilith.language.tiles import full
from trilith.lowering.host import Host, Workgroup, allocate, index

_CLEARING = Workgroup(warps=4)
_ELEMENTS_A_LANE = 16


def integers(*sizes: Expr | int) -> Value:
    shape = [each if isinstance(each, int) else ir.ShapedType.get_dynamic_size() for each in sizes]
    return allocate(ir.MemRefType.get(shape, integer(32)), [each for each in sizes if isinstance(each, Expr)])


def cleared(host: Host, name: str, *sizes: Expr | int) -> Value:
    """Integers that the kernel `name` sets to zero."""
    zeros, width = integers(*sizes), _CLEARING.warps * host.target.lanes * _ELEMENTS_A_LANE
    with host.kernel(name, _CLEARING, ceil_div(index(prod(sizes)), width)) as kernel:
        kernel.buffer(zeros, len(sizes)).box([kernel.item * width], [width]).store(full((1, width), 0))
    return zeros
