"""Writing new tokens to the cache, in place.

One warp serves one block that takes new tokens, for a range of its heads' columns. It pools the block from the
older rows in the cache and the new rows in its own registers, so no warp waits for another. It adds the first old
row to the first new one, and so on, unless the op is batch-invariant: then each row keeps its place in the block.
"""

from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.nsa.decoding import CACHES, Append
from trilith.dialect.scalars import element_bytes
from trilith.language.arithmetic import Expr, Variable, ceil_div, clamp, loop, maximum, minimum, when, where
from trilith.language.tiles import full, iota, reduce, unsigned
from trilith.lowering.cuts import last_at_most
from trilith.lowering.donation import take_over
from trilith.lowering.host import Host, Workgroup, size
from trilith.lowering.nsa.decoding.requests import Requests, cache_rows, check_requests
from trilith.lowering.rules import lowers

_MOST_ROWS = 64  # loaded at once
_TILE_BYTES = 64


@lowers(Append)
def append(op: Append, host: Host) -> list[Value]:
    check_requests(op)
    key_pages, value_pages, pooled_keys, pooled_values = caches = [take_over(op, name, host) for name in CACHES]
    block_size, blocks_a_page = op.block_size, op.page_size // op.block_size
    rows, columns = min(next_power_of_two(block_size), _MOST_ROWS), _TILE_BYTES // element_bytes(op.k.type)
    key_tiles, value_tiles = (-(-x.type.shape[2] * x.type.shape[3] // columns) for x in (op.k, op.v))
    column_tiles = key_tiles + value_tiles
    # A run of tokens may start anywhere in a block. Packed request r numbers its blocks from start // L + 2r on.
    blocks_each = ceil_div(size(op.k, 1) + (block_size - 1), block_size)
    count = size(op.lengths, 0)
    blocks = count * blocks_each if op.cu_seqlens is None else size(op.k, 1) // block_size + count * 2

    with host.kernel("nsa_append", Workgroup(warps=1), blocks * column_tiles) as kernel:
        requests, number, column_tile = Requests(kernel, op), kernel.item // column_tiles, kernel.item % column_tiles

        def first_number(request: Expr) -> Expr:
            return requests.first_row(request) // block_size + request * 2

        if op.cu_seqlens is None:
            each = kernel.number(blocks_each)
            request, nth = number // each, number % each
        else:
            request = last_at_most(number, requests.count, first_number)
            nth = maximum(number - first_number(request), 0)
        end_row = requests.first_row(request + 1)
        added = maximum(end_row - requests.first_row(request), 0)
        # A request that overflows keeps the tokens that fit, since a rollback can make it sound again.
        length = clamp(requests.length(request), 0, requests.capacity + added)
        kept = maximum(length - added, 0)
        block = kept // block_size + nth
        start = block * block_size
        first_new, stop = maximum(start, kept), minimum(start + block_size, minimum(length, requests.capacity))
        page = requests.pages(request, block // blocks_a_page)
        entry = cache_rows(page, requests.page_count, block % blocks_a_page, blocks_a_page)
        completes = stop == start + block_size

        def write(new: Value, pages: Value, pooled: Value, column: Expr) -> None:
            source, cache, means = (kernel.buffer(each, 2, 2) for each in (new, pages, pooled))
            source_row, block_row = unsigned(end_row - (length - first_new)), unsigned(entry * block_size)
            new_row = unsigned(block_row + (first_new - start))
            old_rows, new_rows = {0: where(completes, new_row, 0)}, {0: source_row + (stop - first_new)}
            total, f32 = Variable(full((1, columns), 0.0)), ir.F32Type.get()
            with loop(0, block_size, rows, carry=[total]) as row:
                old = cache.box([block_row + row, column], [rows, columns], old_rows).load()
                fresh = source.box([source_row + row, column], [rows, columns], new_rows).load()
                cache.box([new_row + row, column], [rows, columns], {0: block_row + (stop - start)}).store(fresh)
                if op.batch_invariant:
                    tokens = start + row + iota((rows, 1), 0)
                    is_new = (first_new <= tokens) & (tokens < stop)
                    placed = source.gather(where(is_new, source_row + (tokens - first_new), -1), column, columns)
                    terms = where(is_new, placed, old).to(f32)
                else:
                    terms = old.to(f32) + fresh.to(f32)
                total.set(total + reduce(terms, "sum", axis=0))
            with when(completes):
                means.box([entry, column], [1, columns]).store((total / float(block_size)).to(means.element))

        busy = (first_new < stop) & (entry >= 0)
        with when(busy & (column_tile < key_tiles)):
            write(op.k, key_pages, pooled_keys, column_tile * columns)
        with when(busy & (column_tile >= key_tiles)):
            write(op.v, value_pages, pooled_values, unsigned(column_tile - key_tiles) * columns)
    return caches
