"""Mean pooling. One warp averages one block, for a stretch of its heads' columns."""

from trilith.dialect import nsa
from trilith.dialect.arithmetic import Variable, ceil_div, loop, maximum, minimum, where
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.tile.builder import full, reduce
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.nsa.sequences import boundary, last_at_most, pooled_starts

_ROWS = 8  # loads in flight for each lane
_COLUMNS_A_LANE = 8


def compress(op: nsa.Compress, host: Host) -> list[Value]:
    batch, length, block_size = size(op.x, 0), size(op.x, 1), op.block_size
    if op.cu_seqlens is None:
        entries, starts = ceil_div(length, block_size), None
    else:
        entries = length // block_size + size(op.cu_seqlens, 0) - 1
        starts = pooled_starts(host, op.cu_seqlens, length, block_size)
    result = allocate(op.result.type, [batch, entries])
    width = op.x.type.shape[2] * op.x.type.shape[3]
    columns = min(next_power_of_two(width), _COLUMNS_A_LANE * host.target.lanes)
    stretches = -(-width // columns)

    with host.kernel("nsa_pool", Workgroup(warps=1), batch * entries * stretches) as kernel:
        x, pooled, rows = kernel.buffer(op.x, 2, 2), kernel.buffer(result, 2, 2), kernel.number(length)
        entry, column = kernel.item // stretches, kernel.item % stretches * columns
        if starts is None:
            each = kernel.number(entries)
            start, block = entry // each * rows, entry % each
            end = start + rows
        else:
            edges, firsts = kernel.buffer(op.cu_seqlens), kernel.buffer(starts)
            sequence = last_at_most(entry, firsts.size(0), firsts.read)
            start, block = boundary(edges, sequence, rows), entry - firsts.read(sequence)
            end = where(sequence + 1 < edges.size(0), boundary(edges, sequence + 1, rows), 0)
        first = start + block * block_size
        stop = minimum(first + block_size, end)
        total, f32 = Variable(full((1, columns), 0.0)), ir.F32Type.get()
        with loop(first, stop, _ROWS, carry=[total]) as row:
            total.set(total + reduce(x.box([row, column], [_ROWS, columns], {0: stop}).load().to(f32), "sum", axis=0))
        mean = total / maximum(stop - first, 1).to(f32)
        pooled.box([entry, column], [1, columns]).store(mean.to(pooled.element))
    return [result]
