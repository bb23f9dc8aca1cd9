"""Attention over a paged cache, in three launches.

1. `scan`: the compressed branch, which also leaves its logits.
2. `select`: the selection branch. Every split ranks the blocks for itself, which costs less than another launch. Other
   workgroups attend to the window. They start as `scan` ends, and keep memory busy until the ranking is done.
3. `merge`: joins the splits and applies the gates.

The window takes a launch of its own before these if it has keys of its own, as in the paper's variant, or if a
request's tokens share its loads.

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
from trilith.lowering.cuts import Cut
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, index, multiprocessors, size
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


@lowers(PagedAttention, PagedGeneralAttention)
def paged_attention(op: PagedAttention | PagedGeneralAttention, host: Host) -> tuple[Value, Value]:
    check_requests(op)
    step = _Step(op, host)
    output, indices = (allocate(result.type, [size(op.q, 0), size(op.q, 1)]) for result in op.results)
    window = None
    if isinstance(op, PagedGeneralAttention):
        window = step.window(op.k_swa_pages, op.v_swa_pages)
    elif op.window and step.cut:
        window = step.window(op.key_pages, op.value_pages)
    compressed, logits = step.scan()
    selected, beside = step.select(
        compressed, logits, indices if users(op.indices) else None, 0 if window else op.window
    )
    branches = [(compressed, op.g_cmp), (selected, op.g_slc), *([(window or beside, op.g_swa)] if op.window else [])]
    merge(host, step.schedule.tuning, branches, output)
    return output, indices


def _share(resident: int, units: Expr) -> Expr:
    """How many workgroups each unit can have, if all are to run at once."""
    return multiprocessors() * resident // maximum(units, 1)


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
        tokens = 1 if op.batch_invariant else self.schedule.tuning.shared_tokens
        self.cut = Cut(op.q, op.cu_seqlens, tokens) if tokens > 1 else None  # into the tokens that share loads
        self._sweeps = self.cut.count * (groups * head_tiles(self._heads)) if self.cut else self._units
        self._parts = -(-op.block_size // self.schedule.tuning.keys)  # the tiles of one block

    def _splits(self, wanted: Expr, tiles: Expr) -> Expr:
        if self._op.batch_invariant:
            return clamp(tiles, 1, FEW_SPLITS)
        return clamp(minimum(wanted, tiles), 1, self.schedule.tuning.splits)

    def _sweeping(self, resident: int) -> Workgroup:
        """For a branch whose keys are one range. Tokens that share it hold their queries and sums in more room."""
        tuning = self.schedule.tuning
        if self.cut:
            return Workgroup(tuning.shared_tokens, resident=tuning.scanning_workgroups)
        return Workgroup(tuning.warps, resident=resident)

    def _sweeper(self, kernel: KernelScope) -> tuple[Expr, Walker]:
        """The split and the walker. A token's groups run side by side, since their keys are neighbours in memory."""
        units = kernel.number(self._sweeps)
        return kernel.item // units, Walker(kernel, self._op, self._heads, self.schedule, kernel.item % units, self.cut)

    def window(self, keys: Value, values: Value) -> Partials:
        op, count, reach = self._op, self.schedule.tuning.keys, min(self._op.window, _LONGEST_WINDOW)
        workgroup = self._sweeping(self.schedule.tuning.selecting_workgroups)
        most_tiles = ceil_div(minimum(capacity(op), reach), count)
        splits = self._splits(_share(workgroup.resident, self._sweeps), most_tiles)
        window = Partials.allocate(self._rows, self._heads, splits)
        with self._host.kernel("nsa_decode_window", workgroup, self._sweeps * splits) as kernel:
            split, walker = self._sweeper(kernel)
            oldest, seen = maximum(walker.first_position + 1 - reach, 0), walker.position + 1

            def sees(position: Expr, key: Expr) -> Expr:
                return (key <= position) & (key > position - reach)

            route = Route(keys, values, ceil_div(seen - oldest, count), lambda n: (oldest + n * count, seen), sees=sees)
            walker.leave(walker.walk(route, split, kernel.number(splits)), window, split)
        return window

    def scan(self) -> tuple[Partials, Value]:
        op, heads, tuning = self._op, self._heads, self.schedule.tuning
        keys = tuning.keys
        entry_tiles = ceil_div(capacity(op) // op.block_size, keys) * self._entries.per_block
        splits = self._splits(_share(tuning.scanning_workgroups, self._sweeps), entry_tiles)
        compressed = Partials.allocate(self._rows, heads, splits)
        logits_type = tensor_type([None, None, heads.queries, keys], ir.F32Type.get())
        logits = allocate(logits_type, [self._rows, entry_tiles])

        # It takes no more registers than a workgroup of `select`, so that one of those fits beside it.
        workgroup = self._sweeping(max(tuning.scanning_workgroups, tuning.selecting_workgroups))
        with self._host.kernel("nsa_decode_scan", workgroup, self._sweeps * splits) as kernel:
            split, walker = self._sweeper(kernel)
            step, route = kernel.number(splits), self._entries.route(walker.position, keys)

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
        share, window_splits = _share(tuning.selecting_workgroups, self._units), index(0)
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
