"""The intra-chunk backward on its own: a stream of chunks, each read once and written once."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from itertools import pairwise

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Variable, minimum, when, where
from trilith.language.tiles import full, iota, pick, reduce, rematerialize
from trilith.lowering.host import Host, allocate, size
from trilith.lowering.kda.backward.block_gates import SummedGates
from trilith.lowering.kda.backward.padding import clear_padding
from trilith.lowering.kda.backward.pairs import NOTHING, Pairs, Tokens, over_channels
from trilith.lowering.kda.backward.place import Place, Reader, columns, turned
from trilith.lowering.kda.backward.schedules import IntraSchedule, for_intra
from trilith.lowering.kda.backward.triangles import Triangles
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.staging import shared
from trilith.lowering.rules import lowers


@lowers(kda.IntraBackward)
def intra_backward(op: kda.IntraBackward, host: Host) -> list[Value]:
    schedule, chunks = for_intra(host.target, op), Chunks(op.q, op.cu_seqlens)
    _, _, heads, length = op.d_scores.type.shape
    sizes, parts = [size(op.q, 0), size(op.q, 1)], kda.CHUNK // length
    results = {name: allocate(getattr(op, f"new_{name}").type, sizes) for name in ("dq", "dk", "db", "dg")}
    # Without a producer's warps, only a ring that stands directly in the kernel's loop is filled ahead.
    may_skip = not schedule.depths or schedule.workgroup.producer_registers

    with host.kernel(schedule.name, schedule.workgroup, chunks.count * (parts * heads)) as kernel:
        number = kernel.item // heads
        span = chunks.chunk(kernel, number // parts)
        first = span.first + number % parts * length
        place = Place(kernel, first, minimum(first + length, span.stop), kernel.item % heads, heads)
        with when(place.first < place.stop) if may_skip else nullcontext():
            _Chunk(op, schedule, place).write(results)
    clear_padding(host, op.cu_seqlens, list(results.values()))
    return list(results.values())


class _Chunk:
    def __init__(self, op: kda.IntraBackward, schedule: IntraSchedule, place: Place) -> None:
        self._op, self._schedule, self._place, self._length = op, schedule, place, op.d_scores.type.shape[3]
        self._starts = range(0, self._length, schedule.pairs.block)
        self._reader = Reader(op, place, schedule.depths)

    def write(self, results: dict[str, Value]) -> None:
        op, place, pairs, length = self._op, self._place, self._schedule.pairs, self._length
        rematerialize()
        # What is used first is loaded first, so that no wait for it is a wait for every load.
        squares = [self._reader.load(name, 0, (length, length)) for name in ("d_scores", "d_overlaps")]
        beta, db = (place.scalars(each, length).load((1, length)).to(f32()) for each in (op.beta, op.db))
        triangles = Triangles.of(pairs, squares[0], squares[1])
        total, shape = Variable(full((1, length), NOTHING)), (pairs.block, pairs.channels)

        with columns(op.q.type.shape[3], pairs.channels, total) as column, ExitStack() as held:
            rematerialize()
            gates = self._gates(column)
            q = self._blocks("q", column).__getitem__ if self._schedule.depths else self._held("q", column, held)
            k = self._held("k", column, held)
            strengths, db_before = shared(beta), shared(db)  # only now, so that their loads have had time to arrive
            tokens = Tokens(
                lambda number: q(number).to(f32()),
                lambda number: k(number).to(f32()),
                lambda number: strengths.part((0, number * pairs.block), (1, pairs.block)),
                [SummedGates(each) for each in gates],
            )
            shares, all_pairs = list[Expr](), Pairs(pairs, tokens, triangles)
            all_pairs.forwards()
            for number, found in all_pairs.backwards():
                shares[:0] = found.db
                row = number * pairs.block
                # All three are read before any is stored, since giving a slot back waits for the stores in flight.
                addends = {name: self._reader.load(name, column, shape, row) for name in ("dq", "dk", "dg")}
                for (name, addend), added in zip(addends.items(), turned([found.dq, found.dk, found.dg]), strict=True):
                    result = (triangles.unit * added + addend.to(f32())).to(results[name].type.element_type)
                    place.box(results[name], column, shape, row).store(result)
            total.set(total + triangles.unit * over_channels(shares) + where(column == 0, db_before.load(), 0.0))
        place.scalars(results["db"], length).store(total.to(results["db"].type.element_type))

    def _held(self, name: str, column: Expr, held: ExitStack) -> Callable[[int], Expr]:
        """Gives each block from shared memory, whenever it is needed."""
        pairs = self._schedule.pairs
        copy = held.enter_context(self._reader.rows(name, column, (self._length, pairs.channels)))
        return lambda number: copy.T.part((0, number * pairs.block), pairs.shape)

    def _blocks(self, name: str, column: Expr) -> list[Expr]:
        """Moved to registers at once, so that the next chunk's can take their place."""
        pairs = self._schedule.pairs
        with self._reader.rows(name, column, (self._length, pairs.channels)) as copy:
            return [copy.T.part((0, start), pairs.shape) for start in self._starts]

    def _gates(self, column: Expr) -> list[Expr]:
        blocks = [Variable(each.to(f32())) for each in self._blocks("g", column)]
        count, side = self._place.stop - self._place.first, self._schedule.pairs.block
        with when(count < self._length, carry=blocks):  # The tokens that pad a chunk repeat its last G.
            pairs = [(iota((1, side), 1) + start, block) for start, block in zip(self._starts, blocks, strict=True)]
            last = sum(reduce(where(token == count - 1, block, 0.0), "sum") for token, block in pairs)
            for token, block in pairs:
                block.set(where(token < count, block, last))
        return [blocks[0], *(later - pick(earlier, side, side - 1) for earlier, later in pairwise(blocks))]
