"""Moving tokens: a gather of rows, in either direction."""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.language.arithmetic import ceil_div, where
from trilith.language.tiles import as_index, iota
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_WARPS = 4
_ELEMENTS_A_LANE = 32
_MOST_COLUMNS = 256


@lowers(kda.Reorder)
def reorder(op: kda.Reorder, host: Host) -> list[Value]:
    return [_gather(host, op.x, op.sources)]


@lowers(kda.ReorderBackward)
def reorder_backward(op: kda.ReorderBackward, host: Host) -> list[Value]:
    return [_gather(host, op.d_y, op.places)]


def _gather(host: Host, x: Value, positions: Value) -> Value:
    batch, length, width = size(x, 0), size(x, 1), x.type.shape[2]
    result, columns = allocate(x.type, [batch, length]), min(next_power_of_two(width), _MOST_COLUMNS)
    rows, strips = _WARPS * host.target.lanes * _ELEMENTS_A_LANE // max(columns, 32), -(-width // columns)
    with host.kernel("kda_reorder", Workgroup(_WARPS), ceil_div(batch * length, rows) * strips) as kernel:
        first, column, tokens = kernel.item // strips * rows, kernel.item % strips * columns, kernel.number(length)
        position = as_index(kernel.buffer(positions, 2).box([first], [rows]).load((rows, 1)))
        start = (iota((rows, 1), 0) + first) // tokens * tokens
        source = where((position >= 0) & (position < tokens), start + position, -1)
        moved = kernel.buffer(x, 2).gather(source, column, columns)
        kernel.buffer(result, 2).box([first, column], [rows, columns]).store(moved)
    return result
