"""The gradients of keys and values: which queries each tile of keys meets, and where its sums go."""

from dataclasses import replace

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr, Variable, ceil_div, clamp, lift, loop, maximum, minimum, when, where
from trilith.language.tiles import Buffer, Shared, full, iota, rematerialize, unsigned
from trilith.lowering.host import Host, Workgroup, allocate, index, multiprocessors, size
from trilith.lowering.nsa import schedules
from trilith.lowering.nsa.backward.key_tile import Audience, QueryTile, key_gradients
from trilith.lowering.nsa.branch import Heads, Rows, allocate_sum, store_sum
from trilith.lowering.nsa.inverted import Chunk, InvertedLists
from trilith.lowering.nsa.key_ranges import Reach
from trilith.lowering.nsa.sequences import Keys, KeySpan, warp_uniform

_WAVES = 8  # of workgroups that a split aims at, so that uneven ones even out
_LEAST_SPLIT = 256  # tokens
_SUMMING = Workgroup(warps=4)


def _partials(sizes: list[Expr], *static: int) -> Value:
    shape = [ir.ShapedType.get_dynamic_size()] * len(sizes) + list(static)
    return allocate(ir.MemRefType.get(shape, ir.F32Type.get()), sizes)


def _reached(span: KeySpan, reach: Reach, keys: int) -> Audience:
    last = span.number + (keys - 1)
    first, stop = maximum(span.origin + reach.first_position(span.number), span.first_query), span.stop_query
    if reach.stop_position is not None:
        stop = minimum(span.origin + reach.stop_position(last), stop)

    def hide(probabilities: Variable, tile: QueryTile) -> None:
        numbers, position = iota((keys, probabilities.shape[1]), 0), tile.first - span.origin
        with when(last >= reach.stop_key(position), carry=[probabilities]):
            visible = numbers < reach.stop_key(tile.statistics().position) - span.number
            probabilities.set(where(visible, probabilities, 0.0))
        if reach.first_key is not None:
            with when(span.number < reach.first_key(position + (tile.tokens - 1)), carry=[probabilities]):
                visible = numbers >= reach.first_key(tile.statistics().position) - span.number
                probabilities.set(where(visible, probabilities, 0.0))

    return Audience(first, stop, hide)


def _share_of(whole: Audience, part: Expr, parts: Expr, multiple: int, boundaries: Value | None) -> Audience:
    share = (maximum(whole.stop - whole.first, 0) // (parts * multiple) + 1) * multiple
    first, stop = whole.first + part * share, minimum(whole.first + (part + 1) * share, whole.stop)
    first, stop = warp_uniform(boundaries, first, stop)
    return replace(whole, first=first, stop=stop)


def _listed(chunk: Chunk, rows: Buffer, offset: Expr, block_size: int, held_rows: int) -> Audience:
    """With `held_rows`, which the chunk must not exceed, its rows are first copied to shared memory."""
    first, stop = chunk.first, chunk.stop
    listed: Buffer | Shared = rows
    if held_rows:
        listed = Shared.allocate((held_rows, 1), rows.element)
        listed.store(rows.box([unsigned(first)], [held_rows], {0: stop}).load((held_rows, 1)))
        first, stop = lift(0), stop - first

    def hide(probabilities: Variable, tile: QueryTile) -> None:
        # Lists ascend, so only the first queries can lie within the block.
        with when(tile.first - first < block_size, carry=[probabilities]):
            numbers = iota((probabilities.shape[0], probabilities.shape[1]), 0)
            visible = numbers <= tile.statistics().position - (chunk.position + offset)
            probabilities.set(where(visible, probabilities, 0.0))

    return Audience(first, stop, hide, listed)


def keys_along(
    name: str, op: nsa.BranchBackward, host: Host, statistics: Value, reach: Reach, pooled: bool
) -> list[Value]:
    """Compressed entries are too few to fill the chip, so their queries are split, and the parts summed afterwards."""
    heads = Heads.of(op)
    schedule = schedules.for_keys(host.target, heads)
    keys, widths = Keys(host, op, schedule.keys, pooled), {"k": heads.key_width, "v": heads.value_width}
    addends, items = {"k": op.dk_addend, "v": op.dv_addend}, keys.count * heads.groups
    results = {each: allocate_sum(op, getattr(op, f"d{each}"), addends[each], op.k) for each in "kv"}
    splits = index(1)
    if pooled:
        splits = clamp(multiprocessors() * _WAVES // maximum(items, 1), 1, size(op.q, 1) // _LEAST_SPLIT + 1)
        partials = {
            each: _partials([splits, size(op.k, 0) * size(op.k, 1)], heads.groups, widths[each]) for each in "kv"
        }
        items = items * splits

    for wanted in schedule.passes:
        with host.kernel(f"{name}_d{wanted}", schedule.workgroup, items) as kernel:
            group, number, parts = kernel.item % heads.groups, kernel.item // heads.groups, kernel.number(splits)
            span, split = keys.span(kernel, number // parts), number % parts
            audience = _reached(span, reach, schedule.keys)
            if pooled:
                audience = _share_of(audience, split, parts, schedule.rows, op.cu_seqlens_k)
            totals = key_gradients(kernel, op, schedule, wanted, statistics, (span.first, group), audience)
            for each, first, total in totals:
                if not schedule.workgroup.producer_registers:
                    rematerialize()  # Warps that copied their own keys would hold those addresses all through the loop.
                if pooled:
                    extents = [1, schedule.keys, 1, total.shape[1]]
                    kernel.buffer(partials[each]).box([split, span.first, group, first], extents, {1: span.stop}).store(
                        total
                    )
                else:
                    rows = Rows(span.first, schedule.keys, group, 1, {0: span.stop})
                    addend = None if addends[each] is None else kernel.buffer(addends[each], 2)
                    store_sum(rows, kernel.buffer(results[each], 2), total, 1.0, addend, None, first)
    for each in "kv" if pooled else "":
        _sum_splits(host, partials[each], addends[each], results[each])
    return list(results.values())


def _sum_splits(host: Host, partials: Value, addend: Value | None, result: Value) -> None:
    *_, groups, width = partials.type.shape
    columns = next_power_of_two(width)
    rows = max(_SUMMING.warps * host.target.lanes * 4 // columns, 1)
    with host.kernel("nsa_sum_splits", _SUMMING, ceil_div(size(partials, 1) * groups, rows)) as kernel:
        parts, out, row = kernel.buffer(partials, 1, 2), kernel.buffer(result, 3), kernel.item * rows
        total = Variable(full((rows, columns), 0.0))
        if addend is not None:
            total.set(kernel.buffer(addend, 3).box([row, 0], [rows, columns]).load().to(total.element))
        with loop(0, parts.size(0), carry=[total]) as split:
            total.set(total + parts.box([split, row, 0], [1, rows, columns]).load())
        out.box([row, 0], [rows, columns]).store(total.to(out.element))


def keys_by_lists(op: nsa.SelectedBackward, host: Host, statistics: Value) -> list[Value]:
    """A block stays where it is, and gathers a chunk of the queries that chose it."""
    heads, lists = Heads.of(op), InvertedLists(host, op)
    schedule = schedules.for_listed_keys(host.target, heads, op.block_size)
    parts, widths = -(-op.block_size // schedule.keys), {"k": heads.key_width, "v": heads.value_width}
    partials = {each: _partials([lists.count], op.block_size, widths[each]) for each in "kv"}
    held_rows = next_power_of_two(lists.chunk_tokens) if schedule.list_in_shared else 0

    for wanted in schedule.passes:
        with host.kernel(f"nsa_selected_d{wanted}", schedule.workgroup, lists.count * parts) as kernel:
            number, offset = kernel.item // parts, kernel.item % parts * schedule.keys
            chunk = lists.chunk(kernel, number)
            corner = chunk.first_key + offset, chunk.group
            audience = _listed(chunk, kernel.buffer(lists.rows), offset, op.block_size, held_rows)
            with when(chunk.first < chunk.stop):
                for each, first, total in key_gradients(kernel, op, schedule, wanted, statistics, corner, audience):
                    kernel.buffer(partials[each]).box([number, offset, first], [1, *total.shape]).store(total)
    return [lists.sum_chunks(partials["k"], op.dk_addend, op.k), lists.sum_chunks(partials["v"], op.dv_addend, op.v)]
