"""Attention over a paged cache, in three launches.

1. `scan`: the compressed branch, which also leaves its logits.
2. `select`: the selection branch. Every split ranks the blocks for itself, which costs less than another launch. Other
   workgroups attend to the window. They start as `scan` ends, and keep memory busy until the ranking is done.
3. `merge`: joins the splits and applies the gates.

In the paper's variant the window has keys of its own, and takes a launch of its own before these.

Split counts are formulas of the tensors' shapes alone, so a captured graph serves any lengths. Split n takes every
tile whose number is n modulo the count, and one without tiles changes no bit of the merge. So a fixed count is
batch-invariant, even if it is cut to the tiles that the table can hold.
"""

from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.nsa.decoding import PagedAttention, PagedGeneralAttention
from trilith.dialect.structure import users
from trilith.language.arithmetic import LOG2_E, Expr, ceil_div, clamp, maximum, minimum, when, where
from trilith.language.tiles import admit_next, await_previous
from trilith.lowering.host import Host, Workgroup, allocate, index, multiprocessors, size
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.decoding.entries import Entries
from trilith.lowering.nsa.decoding.partials import Partials, merge
from trilith.lowering.nsa.decoding.ranking import Ranked, Ranking
from trilith.lowering.nsa.decoding.requests import capacity, check_requests
from trilith.lowering.nsa.decoding.schedules import FEW_SPLITS, fit, untuned
from trilith.lowering.nsa.decoding.walk import Route, Walker, head_tiles
from trilith.lowering.rules import lowers
from trilith.passes.base import PassError

_WIDEST = 256
_LONGEST_WINDOW = 2**30


@lowers(PagedAttention)
def paged_attention(op: PagedAttention, host: Host) -> tuple[Value, Value]:
    check_requests(op)
    step = _Step(op, host)
    output, indices = (allocate(result.type, [size(op.q, 0), size(op.q, 1)]) for result in op.results)
    compressed, logits = step.scan()
    selected, window = step.select(compressed, logits, indices if users(op.indices) else None, op.window)
    branches = [(compressed, op.g_cmp), (selected, op.g_slc), *([(window, op.g_swa)] if op.window else [])]
    merge(host, step.schedule.tuning, branches, output)
    return output, indices


@lowers(PagedGeneralAttention)
def paged_general_attention(op: PagedGeneralAttention, host: Host) -> tuple[Value, Value]:
    check_requests(op)
    step = _Step(op, host)
    output, indices = (allocate(result.type, [size(op.q, 0), size(op.q, 1)]) for result in op.results)
    window = step.window(op.k_swa_pages, op.v_swa_pages)
    compressed, logits = step.scan()
    selected, _ = step.select(compressed, logits, indices if users(op.indices) else None, window=0)
    merge(host, step.schedule.tuning, [(compressed, op.g_cmp), (selected, op.g_slc), (window, op.g_swa)], output)
    return output, indices


class _Step:
    def __init__(self, op: PagedAttention | PagedGeneralAttention, host: Host) -> None:
        *_, queries, key_width = op.q.type.shape
        *_, groups, value_width = op.value_pages.type.shape
        if max(key_width, value_width) > _WIDEST:
            raise PassError(op, f"takes head widths up to {_WIDEST}, found {max(key_width, value_width)}")
        self._op, self._host, self._entries = op, host, Entries.of(op)
        self._heads = Heads(op.q.type.element_type, queries, groups, key_width, value_width)
        self.schedule = (untuned if op.batch_invariant else fit)(host.target, self._heads)
        self._rows = size(op.q, 0) * size(op.q, 1)
        self._units = self._rows * (groups * head_tiles(self._heads))
        self._parts = -(-op.block_size // self.schedule.tuning.keys)  # the tiles of one block

    def _share(self, resident: int) -> Expr:
        """How many workgroups each unit can have, if all are to run at once."""
        return multiprocessors() * resident // maximum(self._units, 1)

    def _splits(self, wanted: Expr, tiles: Expr) -> Expr:
        if self._op.batch_invariant:
            return clamp(tiles, 1, FEW_SPLITS)
        return clamp(minimum(wanted, tiles), 1, self.schedule.tuning.splits)

    def window(self, keys: Value, values: Value) -> Partials:
        op, tuning, reach = self._op, self.schedule.tuning, min(self._op.window, _LONGEST_WINDOW)
        most_tiles = ceil_div(minimum(capacity(op), reach), tuning.keys)
        splits = self._splits(self._share(tuning.selecting_workgroups), most_tiles)
        window = Partials.allocate(self._rows, self._heads, splits)
        workgroup = Workgroup(tuning.warps, resident=tuning.selecting_workgroups)
        with self._host.kernel("nsa_decode_window", workgroup, self._units * splits) as kernel:
            units = kernel.number(self._units)
            split, walker = kernel.item // units, Walker(kernel, op, self._heads, self.schedule, kernel.item % units)
            seen = walker.position + 1
            oldest = maximum(seen - reach, 0)
            route = Route(
                keys, values, ceil_div(seen - oldest, tuning.keys), lambda n: (oldest + n * tuning.keys, seen)
            )
            walker.leave(walker.walk(route, split, kernel.number(splits)), window, split)
        return window

    def scan(self) -> tuple[Partials, Value]:
        op, heads, tuning = self._op, self._heads, self.schedule.tuning
        keys = tuning.keys
        entry_tiles = ceil_div(capacity(op) // op.block_size, keys) * self._entries.per_block
        splits = self._splits(self._share(tuning.scanning_workgroups), entry_tiles)
        compressed = Partials.allocate(self._rows, heads, splits)
        logits_type = tensor_type([None, None, heads.queries, keys], ir.F32Type.get())
        logits = allocate(logits_type, [self._rows, entry_tiles])

        # It takes no more registers than a workgroup of `select`, so that one of those fits beside it.
        workgroup = Workgroup(tuning.warps, resident=max(tuning.scanning_workgroups, tuning.selecting_workgroups))
        with self._host.kernel("nsa_decode_scan", workgroup, self._units * splits) as kernel:
            # A token's groups run side by side, since their keys are neighbours in memory.
            units = kernel.number(self._units)
            split, walker = kernel.item // units, Walker(kernel, op, heads, self.schedule, kernel.item % units)
            strides, step = (walker.position + 1) // self._entries.stride, kernel.number(splits)
            route = self._entries.route(strides, keys)

            def on_products(tile: Expr, products: Expr) -> None:
                with when(tile + step * tuning.last_tiles >= route.tiles):
                    admit_next()
                kept = kernel.buffer(logits)
                place = self._entries.place(tile, kept.size(1))
                walker.box(kept, [0], [keys], [place]).store(products * (op.scale * LOG2_E))

            walker.leave(walker.walk(route, split, step, on_products), compressed, split)
        return compressed, logits

    def select(
        self, compressed: Partials, logits: Value, indices: Value | None, window: int
    ) -> tuple[Partials, Partials]:
        """The selection branch and a window over the same keys, which share out the workgroups as they do the keys."""
        op, heads, tuning = self._op, self._heads, self.schedule.tuning
        block_tiles, reach = index(op.slots * self._parts), min(window, _LONGEST_WINDOW)
        window_tiles = ceil_div(minimum(capacity(op), reach), tuning.keys)
        share, window_splits = self._share(tuning.selecting_workgroups), index(0)
        if window:
            window_splits = self._splits(share * window_tiles // (block_tiles + window_tiles), window_tiles)
        block_splits = self._splits(share - window_splits, block_tiles)
        both = Partials.allocate(self._rows, heads, block_splits + window_splits)

        workgroup = Workgroup(tuning.warps, resident=tuning.selecting_workgroups)
        with self._host.kernel("nsa_decode_select", workgroup, self._units * both.splits) as kernel:
            # Rows change fastest, so that the blocks which a long chunk is using at one time fit the L2 cache.
            rows, each = kernel.number(self._rows), heads.groups * head_tiles(heads)
            split, unit = kernel.item // rows // each, kernel.item % rows * each + kernel.item // rows % each
            walker, first_selecting = Walker(kernel, op, heads, self.schedule, unit), kernel.number(window_splits)
            selects = split >= first_selecting  # The window's workgroups are first to find room, and need not wait.
            own = where(selects & (walker.position >= 0), walker.position // op.block_size, -1)
            scores = (self._entries, kernel.buffer(logits), kernel.buffer(compressed.lse))
            ranking = Ranking(self.schedule, *scores, walker.row, walker.group * heads.group_size, heads.group_size)
            with when(selects):
                await_previous()
            ranked = ranking.blocks(own, op.slots)

            route = self._selection_or_window(selects, walker.position + 1, reach, ranked)
            turn = where(selects, split - first_selecting, split)
            softmax = walker.walk(route, turn, where(selects, kernel.number(block_splits), first_selecting))
            walker.leave(softmax, both, split)
            if indices is not None:
                with when((split == first_selecting) & (walker.head_tile == 0)):
                    blocks, lists = ranked.ascending(), kernel.buffer(indices, 2)
                    lists.box([walker.row, walker.group, 0], [1, 1, blocks.shape[0]]).store(blocks)
        return both.part(window_splits, block_splits), both.part(index(0), window_splits)

    def _selection_or_window(self, selects: Expr, seen: Expr, reach: int, ranked: Ranked) -> Route:
        """Both start at the newest keys, so that the selection branch finds its forced blocks in the L2 cache."""
        op, parts, keys = self._op, self._parts, self.schedule.tuning.keys
        oldest = maximum(seen - reach, 0)
        window_tiles = ceil_div(seen - oldest, keys)

        def span(tile: Expr) -> tuple[Expr, Expr]:
            block = maximum(ranked.block(tile // parts), 0) * op.block_size
            start = where(selects, block + tile % parts * keys, oldest + (window_tiles - 1 - tile) * keys)
            return start, where(selects, minimum(block + op.block_size, seen), seen)

        return Route(op.key_pages, op.value_pages, where(selects, ranked.count * parts, window_tiles), span)
