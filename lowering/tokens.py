"""Moving tokens within their sequences. A row from outside a sequence reads as zeros."""

from trilith.dialect import tokens
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.language.tiles import as_index
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_MOST_WARPS = 4
_ELEMENTS_A_LANE = 32


@lowers(tokens.Move)
def move_tokens(op: tokens.Move, host: Host) -> list[Value]:
    return [_take(host, op.x, op.sources)]


@lowers(tokens.MoveBackward)
def move_tokens_backward(op: tokens.MoveBackward, host: Host) -> list[Value]:
    return [_take(host, op.d_moved, op.destinations)]


def _take(host: Host, x: Value, places: Value) -> Value:
    batch, length, width = size(x, 0), size(x, 1), x.type.shape[2]
    result, columns_a_warp = allocate(x.type, [batch, length]), host.target.lanes * _ELEMENTS_A_LANE
    columns = min(next_power_of_two(width), _MOST_WARPS * columns_a_warp)
    warps, column_tiles = -(-columns // columns_a_warp), -(-width // columns)

    with host.kernel("move_tokens", Workgroup(warps), batch * length * column_tiles) as kernel:
        row, column = kernel.item // column_tiles, kernel.item % column_tiles * columns
        sequence, place = row // kernel.number(length), as_index(kernel.buffer(places, 2).read(row))
        token = kernel.buffer(x).box([sequence, place, column], [1, 1, columns]).load()
        kernel.buffer(result, 2).box([row, column], [1, columns]).store(token)
    return result
