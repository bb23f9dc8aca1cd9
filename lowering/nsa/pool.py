"""Mean pooling and its gradient. One warp serves one block, for a range of its heads' columns."""

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Variable, ceil_div, loop, maximum, minimum, where
from trilith.language.tiles import full, reduce, unsigned
from trilith.lowering.cuts import Cut, boundary, last_at_most
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.nsa.branch import allocate_sum
from trilith.lowering.nsa.sequences import pooled_starts
from trilith.lowering.rules import lowers

_ROWS = 8  # loads in flight for each lane
_COLUMNS_A_LANE = 8


def _column_tiles(x: Value, host: Host) -> tuple[int, int]:
    """How many columns a warp takes, and how many warps a row needs."""
    width = x.type.shape[2] * x.type.shape[3]
    columns = min(next_power_of_two(width), _COLUMNS_A_LANE * host.target.lanes)
    return columns, -(-width // columns)


@lowers(nsa.Compress)
def compress(op: nsa.Compress, host: Host) -> list[Value]:
    batch, length, block_size = size(op.x, 0), size(op.x, 1), op.block_size
    if op.cu_seqlens is None:
        entries, starts = ceil_div(length, block_size), None
    else:
        entries = length // block_size + size(op.cu_seqlens, 0) - 1
        starts = pooled_starts(host, op.cu_seqlens, length, block_size)
    result = allocate(op.result.type, [batch, entries])
    columns, column_tiles = _column_tiles(op.x, host)

    with host.kernel("nsa_pool", Workgroup(warps=1), batch * entries * column_tiles) as kernel:
        x, pooled, rows = kernel.buffer(op.x, 2, 2), kernel.buffer(result, 2, 2), kernel.number(length)
        entry, column = kernel.item // column_tiles, kernel.item % column_tiles * columns
        if starts is None:
            each = kernel.number(entries)
            start, block = entry // each * rows, entry % each
            end = start + rows
        else:
            edges, firsts = kernel.buffer(op.cu_seqlens), kernel.buffer(starts)
            sequence = last_at_most(entry, firsts.size(0), firsts.read)
            start, block = boundary(edges, sequence, rows), entry - firsts.read(sequence)
            end = where(sequence + 1 < edges.size(0), boundary(edges, sequence + 1, rows), 0)
        first = unsigned(start + block * block_size)
        stop = minimum(first + block_size, end)
        total, f32 = Variable(full((1, columns), 0.0)), ir.F32Type.get()
        with loop(first, stop, _ROWS, carry=[total]) as row:
            total.set(total + reduce(x.box([row, column], [_ROWS, columns], {0: stop}).load().to(f32), "sum", axis=0))
        mean = total / maximum(stop - first, 1).to(f32)
        pooled.box([entry, column], [1, columns]).store(mean.to(pooled.element))
    return [result]


@lowers(nsa.CompressBackward)
def compress_backward(op: nsa.CompressBackward, host: Host) -> list[Value]:
    """A block that has no entry in `d_result`, or lies outside every packed sequence, gets only its addend."""
    blocks, starts = Cut(op.x, op.cu_seqlens, op.block_size), None
    if op.cu_seqlens is not None:
        starts = pooled_starts(host, op.cu_seqlens, size(op.x, 1), op.block_size)
    result = allocate_sum(op, op.result, op.addend, op.x)
    columns, column_tiles = _column_tiles(op.x, host)

    with host.kernel("nsa_unpool", Workgroup(warps=1), blocks.count * column_tiles) as kernel:
        block, column = blocks.piece(kernel, kernel.item // column_tiles), kernel.item % column_tiles * columns
        batch, entry = block.sequence, block.position // op.block_size
        if starts is not None:
            batch, entry = minimum(block.sequence, 0), kernel.buffer(starts).read(block.sequence) + entry
        output, f32 = kernel.buffer(result, 2, 2), ir.F32Type.get()
        gradient = kernel.buffer(op.d_result, 1, 1, 2).box([batch, entry, column], [1, 1, columns]).load()
        share = gradient.to(f32) / maximum(block.stop - block.first, 1).to(f32)
        with loop(block.first, block.stop, _ROWS) as row:
            place = [row, column], [_ROWS, columns], {0: block.stop}
            total = share.broadcast((_ROWS, columns))
            if op.addend is not None:
                total += kernel.buffer(op.addend, 2, 2).box(*place).load().to(f32)
            output.box(*place).store(total.to(output.element))
    return [result]
