"""The selection branch's lists, inverted: for each group and key block, the query rows that attend to it.

They come from a stable counting sort. The rows are cut into a bounded number of runs, each with its own counter for
every list. One warp walks each run in order, and no other touches its counters, so the result never varies.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.language.arithmetic import Expr, Operand, Variable, ceil_div, clamp, loop, maximum, minimum, where
from trilith.language.tiles import as_index, full, iota, reduce, running_sum
from trilith.lowering.counters import cleared, integers
from trilith.lowering.cuts import Cut, last_at_most
from trilith.lowering.host import Host, KernelScope, Workgroup, index
from trilith.lowering.nsa.branch import allocate_sum
from trilith.lowering.nsa.sequences import Queries

_MOST_RUNS = 512  # More would shorten the walks, and lengthen the table of counters.
_SHORTEST_RUN = 16
_SCANNED_RUNS = 32  # at a time
_WARPS = 4  # in the kernels that only stream
_ELEMENTS_A_LANE = 16
_MOST_COLUMNS = 256


@dataclass(frozen=True)
class Chunk:
    """Part of one list. An unused chunk has neither keys nor queries."""

    group: Expr
    first_key: Expr  # row
    stop_key: Expr
    position: Expr  # of the first key
    first: Expr  # place in `InvertedLists.rows`
    stop: Expr


class InvertedLists:
    """`rows` holds the lists end to end, each ascending: group by group, and in each group block by block.

    Block 0 is on every query's list, so the lists are cut into at most `count` chunks of at most `chunk_tokens`.
    """

    def __init__(self, host: Host, op: nsa.SelectedBackward, chunk_tokens: int = 1024) -> None:
        self._host, self._op, self.chunk_tokens = host, op, chunk_tokens
        self._queries, self._blocks = Queries(host, op, tokens=1), Cut(op.k, op.cu_seqlens_k, op.block_size)
        self._groups: int = op.k.type.shape[2]
        self._lists = self._blocks.count * self._groups
        self._run_length = maximum(ceil_div(self._queries.count, _MOST_RUNS), _SHORTEST_RUN)
        self._runs = (self._queries.count + self._run_length - 1) // self._run_length
        entries = self._queries.count * (self._groups * op.slots)
        self.count = entries // chunk_tokens + minimum(self._lists, entries)
        self.rows = integers(entries)

        # For each list, and for the end: how many rows come before it, and how many chunks.
        self._rows_before, self._chunks_before = integers(self._lists + 1, 1), integers(self._lists + 1)
        counters = cleared(host, "nsa_lists_clear", self._runs, self._lists)
        with self._walk("nsa_lists_count", counters):
            pass
        self._scan_lists(self._scan_runs(counters))
        with self._walk("nsa_lists_place", counters) as (kernel, row, lists, ranks):
            places = where(lists >= 0, kernel.buffer(self._rows_before).gather(lists, 0, 1) + ranks, -1)
            kernel.buffer(self.rows).scatter(places, row.broadcast(places.shape))

    def chunk(self, kernel: KernelScope, number: Expr) -> Chunk:
        rows_before, chunks_before = kernel.buffer(self._rows_before), kernel.buffer(self._chunks_before)
        lists, blocks = kernel.number(self._lists), kernel.number(self._blocks.count)
        own = last_at_most(number, lists, chunks_before.read)
        used, block = number < chunks_before.read(lists), self._blocks.piece(kernel, own % blocks)
        end = rows_before.read(own + 1, 0)
        first = where(used, rows_before.read(own, 0) + (number - chunks_before.read(own)) * self.chunk_tokens, end)
        stop_key = where(used, maximum(block.stop, block.first), block.first)
        stop = first + minimum(end - first, self.chunk_tokens)
        return Chunk(own // blocks, block.first, stop_key, block.position, first, stop)

    def sum_chunks(self, partials: Value, addend: Value | None, like: Value) -> Value:
        """For every key row, `addend` plus its rows of `partials` [count, block_size, width], in the chunks' order."""
        block_size, width = self._op.block_size, like.type.shape[3]
        result = allocate_sum(self._op, like, addend, like)
        columns = min(next_power_of_two(width), _MOST_COLUMNS)
        rows = min(next_power_of_two(block_size), _WARPS * self._host.target.lanes * _ELEMENTS_A_LANE // columns)
        parts, column_tiles = -(-block_size // rows), -(-width // columns)

        with self._host.kernel("nsa_sum_chunks", Workgroup(_WARPS), self._lists * (parts * column_tiles)) as kernel:
            terms, chunks_before = kernel.buffer(partials), kernel.buffer(self._chunks_before)
            own, blocks = kernel.item // (parts * column_tiles), kernel.number(self._blocks.count)
            row, column = kernel.item // column_tiles % parts * rows, kernel.item % column_tiles * columns
            block = self._blocks.piece(kernel, own % blocks)
            place = [block.first + row, own // blocks, column], [rows, 1, columns], {0: block.stop}
            total = Variable(full((rows, columns), 0.0))
            if addend is not None:
                total.set(kernel.buffer(addend, 2).box(*place).load().to(total.element))
            with loop(chunks_before.read(own), chunks_before.read(own + 1), carry=[total]) as chunk:
                term = terms.box([chunk, row, column], [1, rows, columns], {1: block.stop - block.first})
                total.set(total + term.load())
            output = kernel.buffer(result, 2)
            output.box(*place).store(total.to(output.element))
        return result

    @contextmanager
    def _walk(self, name: str, counters: Value) -> Iterator[tuple[KernelScope, Expr, Expr, Expr]]:
        """A kernel that counts each row on its lists, with a slot in each lane.

        The `with` block gets the row, each slot's list (-1 if it has none), and what that list's counter held before.
        """
        op, lanes = self._op, self._host.target.lanes
        with self._host.kernel(name, Workgroup(warps=1), self._runs * self._groups) as kernel:
            run, group = kernel.item // self._groups, kernel.item % self._groups
            length, blocks = kernel.number(self._run_length), kernel.number(self._blocks.count)
            with loop(run * length, minimum((run + 1) * length, kernel.number(self._queries.count))) as row:
                span = self._queries.span(kernel, row)
                position, first = span.last_position, self._blocks.first_of_sequence(kernel, span.keys)
                # Only boundaries that are out of order can put a visible block past the last.
                visible = where(position >= 0, minimum(position // op.block_size + 1, blocks - first), 0)
                slots: Operand = op.slots
                if op.block_counts is not None:
                    slots = clamp(as_index(kernel.buffer(op.block_counts, 2).read(row, group)), 0, op.slots)
                with loop(0, op.slots, lanes) as slot:
                    chosen = kernel.buffer(op.block_indices, 2).box([row, group, slot], [1, 1, lanes])
                    block = as_index(chosen.load((lanes, 1)))
                    listed = (iota((lanes, 1), 0) + slot < slots) & (block >= 0) & (block < visible)
                    lists = where(listed, group * blocks + first + block, -1)
                    own = where(listed, run * kernel.number(self._lists) + lists, -1)
                    yield kernel, row, lists, kernel.buffer(counters, 2).atomic_add(own, 1)

    def _scan_runs(self, counters: Value) -> Value:
        """Leaves in each counter how many rows the earlier runs put on its list, and gives the lists' lengths."""
        lengths, width = integers(self._lists), self._host.target.lanes
        with self._host.kernel("nsa_lists_scan_runs", Workgroup(warps=1), ceil_div(self._lists, width)) as kernel:
            table, before = kernel.buffer(counters), Variable(full((1, width), 0))
            with loop(0, table.size(0), _SCANNED_RUNS, carry=[before]) as run:
                box = table.box([run, kernel.item * width], [_SCANNED_RUNS, width])
                box.store(_sums_before(box.load(), before, axis=0))
            kernel.buffer(lengths).box([kernel.item * width], [width]).store(before)
        return lengths

    def _scan_lists(self, lengths: Value) -> None:
        width = self._host.target.lanes * _ELEMENTS_A_LANE // 2
        with self._host.kernel("nsa_lists_scan", Workgroup(warps=1), index(1)) as kernel:
            rows_before, chunks_before = kernel.buffer(self._rows_before, 2), kernel.buffer(self._chunks_before)
            rows, chunks = Variable(full((1, 1), 0)), Variable(full((1, 1), 0))
            with loop(0, chunks_before.size(0), width, carry=[rows, chunks]) as first:
                own = kernel.buffer(lengths).box([first], [width]).load()
                rows_before.box([first], [width]).store(_sums_before(own, rows))
                chunks_before.box([first], [width]).store(_sums_before(ceil_div(own, self.chunk_tokens), chunks))


def _sums_before(counts: Expr, total: Variable, axis: int = 1) -> Expr:
    """For each count, `total` plus those before it. `total` then takes them all."""
    sums = total + running_sum(counts, axis) - counts
    total.set(total + reduce(counts, "sum", axis))
    return sums
