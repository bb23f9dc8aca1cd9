"""The kernels of the `grad` dialect."""

from collections.abc import Sequence
from math import prod

from trilith.dialect import grad
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, ceil_div
from trilith.language.tiles import full
from trilith.lowering.host import Host, Workgroup, allocate, index, size
from trilith.lowering.rules import lowers

_WARPS = 4
_ELEMENTS_A_LANE = 16
_MOST_COLUMNS = 256


@lowers(grad.Sum)
def add(op: grad.Sum, host: Host) -> list[Value]:
    sizes = [size(op.terms[0], axis) for axis in range(op.result.type.rank)]
    return [_write_sum("grad_sum", allocate(op.result.type, sizes), op.terms, host)]


@lowers(grad.Zeros)
def zeros(op: grad.Zeros, host: Host) -> list[Value]:
    type_, dynamic = op.result.type, map(Expr, op.sizes)
    sizes = [next(dynamic) if type_.is_dynamic_dim(axis) else index(type_.shape[axis]) for axis in range(type_.rank)]
    return [_write_sum("grad_zeros", allocate(type_, sizes), [], host)]


def copy_of(buffer: Value, host: Host) -> Value:
    sizes = [size(buffer, axis) for axis in range(buffer.type.rank)]
    return _write_sum("copy", allocate(buffer.type, sizes), [buffer], host)


def _write_sum(name: str, result: Value, terms: Sequence[Value], host: Host) -> Value:
    """Each tensor is taken as a matrix, each row of which spans the axes after the last dynamic one."""
    rank = result.type.rank
    leading = max((axis + 1 for axis in range(rank) if result.type.is_dynamic_dim(axis)), default=rank // 2)
    height, width = index(prod(size(result, axis) for axis in range(leading))), prod(result.type.shape[leading:])
    columns = min(next_power_of_two(max(width, 1)), _MOST_COLUMNS)
    rows, column_tiles = _WARPS * host.target.lanes * _ELEMENTS_A_LANE // columns, max(-(-width // columns), 1)

    with host.kernel(name, Workgroup(_WARPS), ceil_div(height, rows) * column_tiles) as kernel:
        output, *inputs = (kernel.buffer(each, leading, rank - leading) for each in (result, *terms))
        place = [kernel.item // column_tiles * rows, kernel.item % column_tiles * columns], [rows, columns]
        loaded = [each.box(*place).load().to(f32() if len(terms) > 1 else each.element) for each in inputs]
        first, *others = loaded or [full((rows, columns), 0.0)]
        output.box(*place).store(sum(others, first).to(output.element))
    return result
