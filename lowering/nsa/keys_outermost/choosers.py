"""For each slab, group and block, the query rows that chose the block.

Atomic counters hand out the places, so their order varies from run to run. No result does: a row's partial is the same
wherever the row stands in a tile. The sums over rows of the backward pass need the stable sort of `inverted.py`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trilith.dialect.layout import next_power_of_two
from trilith.language.arithmetic import Expr, ceil_div, loop, maximum, minimum, where
from trilith.language.tiles import as_index, bound, iota, unsigned
from trilith.lowering.counters import cleared, integers
from trilith.lowering.cuts import Cut
from trilith.lowering.host import Host, KernelScope, Workgroup, size
from trilith.lowering.nsa.branch import Heads, Rows
from trilith.lowering.nsa.keys_outermost.slabs import Selection, Slabs
from trilith.lowering.nsa.sequences import Queries

_ENTRIES_A_LANE = 4
_MOST_COLUMNS = 16


class Chunk(NamedTuple):
    """Part of one block's choosers. An unused chunk is all zeros."""

    block: Expr  # among those of all sequences
    first: Expr  # place
    stop: Expr


class Choosers:
    """Each group of a slab has `capacity` *places*. `rows` holds the row at each place, slab after slab.

    `seen` holds how many keys of the block that row sees, unless every row sees them all. `places` holds the place of
    each entry of the lists, or -1 if it is skipped. A block may be on every list, so its choosers are cut into chunks
    of at most `chunk_tokens`. A group has at most `chunks` in one slab.
    """

    def __init__(self, host: Host, op: Selection, slabs: Slabs, chunk_rows: int) -> None:
        heads = Heads.of(op)
        self._host, self._op, self._slabs, self._groups = host, op, slabs, heads.groups
        self.blocks, self._sections = Cut(op.k, op.cu_seqlens_k, op.block_size), slabs.count * heads.groups
        self.chunk_tokens = next_power_of_two(max(chunk_rows // heads.group_size, 1))
        self.chunks = slabs.capacity // self.chunk_tokens + minimum(self._reached_blocks(), slabs.capacity)
        self.rows = integers(self._sections * slabs.capacity)
        self.seen = None if slabs.skips_forced else integers(self._sections * slabs.capacity)
        self.places = integers(size(op.q, 0) * size(op.q, 1), heads.groups, next_power_of_two(len(slabs.slots)))

        # For each group of each slab: a counter for every block, then one of its places and one of its chunks.
        self._counters = cleared(host, "nsa_lists_clear", self._sections, self.blocks.count + 2)
        self._table = cleared(host, "nsa_lists_clear", self._sections * self.chunks, len(Chunk._fields))
        with self._count("nsa_choosers_count"):
            pass
        self._hand_out()
        with self._count("nsa_choosers_place") as (kernel, lists, column, places, seen):
            row = lists.token + iota((lists.tokens, places.shape[1]), 0)
            before = row // kernel.number(slabs.tokens) * kernel.number(slabs.places)
            for table, values in ((self.rows, row), (self.seen, seen)):
                if table is not None:
                    kernel.buffer(table).scatter(where(places >= 0, before + places, -1), values)
            lists.vectors(kernel.buffer(self.places), places.shape[1], column).store(places)

    def chunk(self, kernel: KernelScope, number: Expr) -> Chunk:
        """Chunks are numbered slab by slab, and in each slab group by group."""
        table = kernel.buffer(self._table)
        return Chunk(*(unsigned(table.read(number, field)) for field in range(len(Chunk._fields))))

    def _reached_blocks(self) -> Expr:
        """The most that the sequences of one slab can have."""
        op = self._op
        if op.cu_seqlens_k is not None:
            return self.blocks.count
        sequences = minimum(self._slabs.tokens // maximum(size(op.q, 1), 1) + 2, size(op.q, 0))
        return sequences * ceil_div(size(op.k, 1), op.block_size)

    @contextmanager
    def _count(self, name: str) -> Iterator[tuple[KernelScope, Rows, Expr, Expr, Expr]]:
        """A kernel that counts each entry on its block's counter.

        The `with` block gets some lists and the first of some columns of `places`. For each of those entries it gets
        what the counter held, and how many keys are seen.
        """
        op, slots = self._op, self._slabs.slots
        columns = min(next_power_of_two(len(slots)), _MOST_COLUMNS)
        shape = self._host.target.lanes * _ENTRIES_A_LANE // columns, columns
        queries = Queries(self._host, op, tokens=shape[0])
        with self._host.kernel(name, Workgroup(warps=1), queries.count * self._groups) as kernel:
            span, group = queries.span(kernel, kernel.item // self._groups), kernel.item % self._groups
            lists, token = Rows(span.first, shape[0], group, 1, {0: span.stop}), iota(shape, 0)
            blocks, first = kernel.number(self.blocks.count), self.blocks.first_of_sequence(kernel, span.keys)
            position = span.position + token
            own = maximum(position, 0) // op.block_size
            least, most = (1, own - 2) if self._slabs.skips_forced else (0, own)
            section = (span.first + token) // kernel.number(self._slabs.tokens) * self._groups + group
            with loop(0, next_power_of_two(len(slots)), columns) as column:
                slot = iota(shape, 1) + column + slots.start
                block = as_index(
                    lists.vectors(kernel.buffer(op.block_indices, 2), columns, column + slots.start).load()
                )
                listed = (slot < slots.stop) & (position >= 0) & (position <= span.last_position)
                # Only boundaries that are out of order can put a visible block past the last.
                listed &= (block >= least) & (block <= most) & (block < blocks - first)
                if op.block_counts is not None:
                    listed &= slot < as_index(lists.column(kernel.buffer(op.block_counts, 2)))
                counter = where(listed, section * (blocks + 2) + first + block, -1)
                held = where(listed, kernel.buffer(self._counters, 2).atomic_add(counter, 1), -1)
                yield kernel, lists, column, held, minimum(position + 1 - block * op.block_size, op.block_size)

    def _hand_out(self) -> None:
        """Gives each block its places and its chunks, and leaves the first place in its counter."""
        lanes = self._host.target.lanes
        tiles = ceil_div(self.blocks.count, lanes)
        with self._host.kernel("nsa_choosers_chunks", Workgroup(warps=1), self._sections * tiles) as kernel:
            counters, blocks = kernel.buffer(self._counters, 2), kernel.number(self.blocks.count)
            section, start = kernel.item // kernel.number(tiles), kernel.item % kernel.number(tiles) * lanes
            base, room = section * (blocks + 2), kernel.number(self.chunks)
            own = counters.box([base + start], [lanes], {0: base + blocks})
            lengths = own.load((lanes, 1))

            def take(counter: int, amounts: Expr) -> Expr:
                return counters.atomic_add(where(amounts > 0, base + blocks + counter, -1), amounts)

            chunks = ceil_div(lengths, self.chunk_tokens)
            first, first_chunk = (
                section % self._groups * kernel.number(self._slabs.capacity) + take(0, lengths),
                take(1, chunks),
            )
            own.store(first)
            with loop(0, bound(chunks)) as number:
                begin = first + number * self.chunk_tokens
                chunk = Chunk(start + iota((lanes, 1), 0), begin, minimum(begin + self.chunk_tokens, first + lengths))
                used = (number < chunks) & (first_chunk + number < room)
                for field, values in enumerate(chunk):
                    place = (section * room + first_chunk + number) * len(chunk) + field
                    kernel.buffer(self._table, 2).scatter(where(used, place, -1), values)
