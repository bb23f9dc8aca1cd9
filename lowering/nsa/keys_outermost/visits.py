"""One workgroup's visit to a block: it holds the keys and values, and takes a chunk of their choosers tile by tile."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import gcd

from trilith.dialect.definition import Value
from trilith.language.arithmetic import Expr, Operand, Variable, ceil_div, loop, minimum, where
from trilith.language.tiles import Buffer, Ring, Shared, iota, unsigned
from trilith.lowering.cuts import Piece
from trilith.lowering.host import Host, KernelScope, multiprocessors
from trilith.lowering.nsa.branch import Heads, Rows
from trilith.lowering.nsa.keys_outermost.choosers import Choosers
from trilith.lowering.nsa.keys_outermost.division import Selection
from trilith.lowering.nsa.schedules import PartialSchedule
from trilith.lowering.nsa.streams import stream


@dataclass(frozen=True)
class Visit:
    """One tile of queries, and the block that they meet."""

    kernel: KernelScope
    schedule: PartialSchedule
    keys: Shared
    values: Shared
    rows: Buffer | Shared  # a list of q's
    entries: Rows  # the tile's part of that list
    places: Rows  # with the heads counted within their group
    seen: Expr | int  # keys, by each row

    def gather(self, source: Value, width: int) -> Ring:
        """A ring that is filled with the tile's rows of `source`, which has the axes of q."""
        return self._gather(self.kernel.buffer(source, 2), width, [self.entries.head, 0], [self.entries.heads, width])

    def gather_fields(self, source: Value) -> Ring:
        """The same for rows of a few numbers, of which a token's are copied as one."""
        rows, width = self.entries, source.type.shape[3]
        return self._gather(self.kernel.buffer(source, 2, 2), width, [rows.head * width], [rows.heads * width])

    def _gather(self, buffer: Buffer, width: int, origins: Sequence[Operand], extents: Sequence[int]) -> Ring:
        ring, rows = stream(self.schedule.depth, (self.schedule.rows, width), buffer.element), self.entries
        ring.fill(buffer.listed_box(self.rows, [unsigned(rows.token), *origins], [rows.tokens, *extents], rows.limits))
        return ring

    def hide(self, scores: Variable, hidden: float) -> None:
        """Sets what a row must not see to the given value."""
        if isinstance(self.seen, Expr) or self.seen < self.schedule.block:
            scores.set(where(iota((self.schedule.rows, self.schedule.block), 1) < self.seen, scores, hidden))


def _hold(buffer: Buffer, block: Piece, group: Expr, keys: int, width: int) -> Ring:
    ring = Ring(1, (keys, width), buffer.element)
    ring.fill(buffer.box([block.first, group, 0], [keys, 1, width], {0: block.stop}), (keys, width))
    return ring


def _in_shared(column: Expr) -> Shared:
    shared = Shared.allocate((column.shape[0], 1), column.element)
    shared.store(column)
    return shared


@contextmanager
def visiting(name: str, host: Host, op: Selection, schedule: PartialSchedule, choosers: Choosers) -> Iterator[Visit]:
    """A kernel for each slab, whose loop over a chunk's tiles is the `with` block.

    Groups change slowest, so that the queries in use at one time fit the L2 cache. The host does not know how many
    chunks there are, so a bounded number of workgroups share out each group's.
    """
    group_size, groups = Heads.of(op).group_size, Heads.of(op).groups
    heads, most = gcd(group_size, schedule.rows), choosers.chunk_tokens
    tokens, head_tiles = schedule.rows // heads, group_size // heads
    visitors = minimum(choosers.most_chunks, multiprocessors() * schedule.visitors)
    with host.kernel(name, schedule.workgroup, visitors * groups) as kernel:
        stride = kernel.number(visitors)
        group = kernel.item // stride
        with loop(kernel.item % stride, choosers.chunks(kernel, group), stride) as number:
            chunk = choosers.chunk(kernel, group, number)
            first, count = chunk.first, chunk.stop - chunk.first
            tables = [each for each in (choosers.rows, choosers.seen) if each is not None]
            rows, *seen = (
                kernel.buffer(each).box([first], [most], {0: first + count}).load((most, 1)) for each in tables
            )
            block, widths = choosers.blocks.piece(kernel, chunk.block), (schedule.key_width, schedule.value_width)
            held = [
                _hold(kernel.buffer(source, 2), block, group, schedule.block, width)
                for source, width in zip((op.k, op.v), widths, strict=True)
            ]
            # A producer cannot see the consumers' shared memory.
            apart = schedule.workgroup.producer_registers
            listed, origin = (kernel.buffer(choosers.rows), first) if apart else (_in_shared(rows), 0)
            counts = _in_shared(*seen) if seen else None
            keys, values = (ring.consume() for ring in held)

            with loop(0, ceil_div(count, tokens) * head_tiles) as step:
                token, head = step // head_tiles * tokens, step % head_tiles * heads
                entries = Rows(token + origin, tokens, group * group_size + head, heads, {0: count + origin})
                places = Rows(chunk.first + token, tokens, head, heads, {0: chunk.stop})
                own = token + iota((schedule.rows, 1), 0) // heads
                visible = op.block_size if counts is None else counts.lookup(own)
                yield Visit(kernel, schedule, keys, values, listed, entries, places, visible)
            for ring in held:
                ring.release()
