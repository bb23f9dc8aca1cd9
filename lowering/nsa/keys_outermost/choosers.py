"""For each group and block, the query rows of one slab that chose the block.

Atomic counters hand out the places, so their order varies from run to run. No result does: a row's partial is the same
wherever the row stands in a tile. The sums over rows of the backward pass need the stable sort of `inverted.py`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.language.arithmetic import Expr, ceil_div, loop, maximum, minimum, where
from trilith.language.tiles import as_index, bound, full, iota, unsigned
from trilith.lowering.counters import cleared, integers
from trilith.lowering.cuts import Cut
from trilith.lowering.host import Host, KernelScope, Workgroup
from trilith.lowering.nsa.branch import Heads, Rows
from trilith.lowering.nsa.keys_outermost.division import Selection
from trilith.lowering.nsa.keys_outermost.slabs import Slabs

_ENTRIES_A_LANE = 4
_MOST_COLUMNS = 16
_PLACES, _CHUNKS = range(2)


class Chunk(NamedTuple):
    """Part of one block's choosers."""

    block: Expr  # among those of all sequences
    first: Expr  # place
    stop: Expr


class Choosers:
    """Each group has `slabs.capacity` *places*. `rows` holds the row at each, for the slab whose turn it is.

    `seen` holds how many keys of the block that row sees, unless every row sees them all. `places` holds the place of
    each entry of the slab's lists, or -1 if it is skipped. A block may be on every list, so its choosers are cut into
    chunks of at most `chunk_tokens`. A group has at most `most_chunks`.
    """

    def __init__(self, host: Host, op: Selection, slabs: Slabs, chunk_rows: int) -> None:
        heads, division = Heads.of(op), slabs.division
        self._host, self._op, self._slabs, self._groups = host, op, slabs, heads.groups
        self.blocks = Cut(op.k, op.cu_seqlens_k, op.block_size)
        self.chunk_tokens = next_power_of_two(max(chunk_rows // heads.group_size, 1))
        self.most_chunks = slabs.capacity // self.chunk_tokens + minimum(self.blocks.count, slabs.capacity)
        self.columns = max(next_power_of_two(len(division.slots)), host.target.lanes // division.span_tokens)
        self.rows, self.seen = integers(slabs.places), None if division.skips_forced else integers(slabs.places)
        self.places = integers(slabs.items, division.span_tokens, self.columns)
        self._table = integers(self.most_chunks * heads.groups, len(Chunk._fields))

        # A counter for each block of each group. After those, each group of each slab counts its places and its chunks.
        self._lists = minimum(slabs.count, 1) * self.blocks.count * heads.groups
        self._counters = cleared(host, "nsa_lists_clear", self._lists + slabs.count * (2 * heads.groups))
        next_places = integers(self._lists)
        with self._count("nsa_choosers_count", self._counters):
            pass
        self._hand_out(next_places)
        with self._count("nsa_choosers_place", next_places) as (kernel, row, column, places, seen):
            for table, values in ((self.rows, row), (self.seen, seen)):
                if table is not None:
                    kernel.buffer(table).scatter(places, values)
            kernel.buffer(self.places).box([kernel.item, 0, column], [1, *places.shape]).store(places)

    def chunks(self, kernel: KernelScope, group: Expr) -> Expr:
        used = kernel.buffer(self._counters).read(self._totals(kernel, group) + _CHUNKS)
        return minimum(used, kernel.number(self.most_chunks))

    def chunk(self, kernel: KernelScope, group: Expr, number: Expr) -> Chunk:
        table, row = kernel.buffer(self._table), group * kernel.number(self.most_chunks) + number
        return Chunk(*(unsigned(table.read(row, field)) for field in range(len(Chunk._fields))))

    def _totals(self, kernel: KernelScope, group: Expr) -> Expr:
        return kernel.number(self._lists) + (kernel.number(self._slabs.turn) * self._groups + group) * 2

    @contextmanager
    def _count(self, name: str, counters: Value) -> Iterator[tuple[KernelScope, Expr, Expr, Expr, Expr]]:
        """A kernel that counts each entry on its block's counter.

        The `with` block gets some entries' rows of q, and the first of their columns of `places`. For each of those
        entries it gets what the counter held, and how many keys are seen.
        """
        op, slabs, division = self._op, self._slabs, self._slabs.division
        tokens, columns = shape = division.span_tokens, min(self.columns, _MOST_COLUMNS)
        workgroup = Workgroup(warps=max(tokens * columns // (self._host.target.lanes * _ENTRIES_A_LANE), 1))
        with (
            self._host.kernel(name, workgroup, slabs.items) as kernel,
            slabs.entering(kernel, kernel.item) as (span, group),
        ):
            lists, token, slots = Rows(span.first, tokens, group, 1, {0: span.stop}), iota(shape, 0), division.slots
            blocks, first = kernel.number(self.blocks.count), self.blocks.first_of_sequence(kernel, span.keys)
            position = span.position + token
            own = maximum(position, 0) // op.block_size
            least, most = (1, own - 2) if division.skips_forced else (0, own)
            with loop(0, self.columns, columns) as column:
                slot = iota(shape, 1) + column + slots.start
                block = as_index(
                    lists.vectors(kernel.buffer(op.block_indices, 2), columns, column + slots.start).load()
                )
                listed = (slot < slots.stop) & (position >= 0) & (position <= span.last_position)
                # Only boundaries that are out of order can put a visible block past the last.
                listed &= (block >= least) & (block <= most) & (block < blocks - first)
                if op.block_counts is not None:
                    listed &= slot < as_index(lists.column(kernel.buffer(op.block_counts, 2)))
                counter = where(listed, group * blocks + first + block, -1)
                held = where(listed, kernel.buffer(counters).atomic_add(counter, 1), -1)
                seen = minimum(position + 1 - block * op.block_size, op.block_size)
                yield kernel, span.first + token, column, held, seen

    def _hand_out(self, first_places: Value) -> None:
        """Gives each block its places and its chunks, and clears its counter for the next slab."""
        lanes = self._host.target.lanes
        tiles = ceil_div(self.blocks.count, lanes)
        with self._host.kernel("nsa_choosers_chunks", Workgroup(warps=1), tiles * self._groups) as kernel:
            counters, blocks = kernel.buffer(self._counters), kernel.number(self.blocks.count)
            group, start = kernel.item // kernel.number(tiles), kernel.item % kernel.number(tiles) * lanes
            own, room = ([group * blocks + start], [lanes], {0: (group + 1) * blocks}), kernel.number(self.most_chunks)
            lengths, totals = counters.box(*own).load((lanes, 1)), self._totals(kernel, group)

            def take(counter: int, amounts: Expr) -> Expr:
                return counters.atomic_add(where(amounts > 0, totals + counter, -1), amounts)

            chunks = ceil_div(lengths, self.chunk_tokens)
            first = group * kernel.number(self._slabs.capacity) + take(_PLACES, lengths)
            first_chunk = take(_CHUNKS, chunks)
            kernel.buffer(first_places).box(*own).store(first)
            counters.box(*own).store(full((lanes, 1), 0))
            with loop(0, bound(chunks)) as number:
                begin = first + number * self.chunk_tokens
                chunk = Chunk(start + iota((lanes, 1), 0), begin, minimum(begin + self.chunk_tokens, first + lengths))
                used = (number < chunks) & (first_chunk + number < room)
                for field, values in enumerate(chunk):
                    place = (group * room + first_chunk + number) * len(chunk) + field
                    kernel.buffer(self._table, 2).scatter(where(used, place, -1), values)
