"""The vocabulary of kernel bodies. With the operators of `Expr`, a body reads like its formulas."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from trilith.dialect import tile
from trilith.dialect.instructions import INSTRUCTIONS, METHODS, Method
from trilith.dialect.layout import Shape
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.tile.flags import has_whole_lines
from trilith.dialect.tile.memory import uneven_axes, unmerged
from trilith.dialect.tile.types import BoxType, RingType, SharedType, contents, element_type, shape_of
from trilith.language.arithmetic import Expr, Operand, Variable, clamp, lift, loop, maximum


def _tensor(shape: Sequence[int], element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), element)


def program_id() -> Expr:
    return Expr(tile.ProgramId(integer(32)).result)


def program_count() -> Expr:
    return Expr(tile.ProgramCount(integer(32)).result)


def admit_next() -> None:
    tile.AdmitNext()


def await_previous(for_producer: bool = False) -> None:
    """What comes before this may run beside the launch before. See `tile.AwaitPrevious`."""
    tile.AwaitPrevious(for_producer)


def rematerialize() -> None:
    """Spares registers in a long body: what follows reuses no address, and no load, from before."""
    tile.Rematerialize()


def schedule_barrier(*tiles: Expr) -> None:
    """Spares registers in a long body: these are computed here, and not where they are first used."""
    for each in tiles:
        tile.ScheduleBarrier(each.value)


def uniform(number: Expr) -> Expr:
    """Spares registers: for an i32 that is worked out from loads, and lives through a long loop."""
    return Expr(tile.Uniform(number.value, number.type).result)


def unsigned(number: Expr) -> Expr:
    """Spares checks: for an i32 in the origins of boxes that never reach into a buffer from before its start."""
    return Expr(tile.Unsigned(number.value, number.type).result)


def full(shape: Shape, value: Operand) -> Expr:
    return lift(value).broadcast(shape)


def iota(shape: Shape, axis: int) -> Expr:
    return Expr(tile.Iota(axis, _tensor(shape, integer(32))).result)


def reduce(source: Expr, kind: str, axis: int = 1) -> Expr:
    shape = list(source.shape)
    shape[axis] = 1
    return Expr(tile.Reduce(source.value, kind, axis, _tensor(shape, source.element)).result)


def fold(source: Expr, group: int) -> Expr:
    """The sum of each `group` consecutive rows."""
    rows, columns = source.shape
    return Expr(tile.Fold(source.value, _tensor((rows // group, columns), source.element)).result)


def bound(source: Expr) -> Expr:
    """For `when` or the end of a `loop`, so that each warp does only what its own rows need. See `tile.Bound`."""
    return Expr(tile.Bound(source.value, source.element).result)


def running_sum(source: Expr, axis: int = 1) -> Expr:
    return Expr(tile.Scan(source.value, axis, source.type).result)


def pick(source: Expr, group: int, member: int, axis: int = 1) -> Expr:
    """In each run of `group` elements along `axis`, all become number `member`."""
    return Expr(tile.Pick(source.value, axis, group, member, source.type).result)


def part(source: Expr, offsets: Shape, shape: Shape) -> Expr:
    return Expr(tile.Slice(source.value, offsets, _tensor(shape, source.element)).result)


def concat(parts: Sequence[Expr], axis: int = 1) -> Expr:
    shape = list(parts[0].shape)
    shape[axis] *= len(parts)
    return Expr(tile.Concat([each.value for each in parts], axis, _tensor(shape, parts[0].element)).result)


def reshape(source: Expr, shape: Shape) -> Expr:
    return Expr(tile.Reshape(source.value, _tensor(shape, source.element)).result)


def transpose(source: Expr) -> Expr:
    return Expr(tile.Transpose(source.value, _tensor(source.shape[::-1], source.element)).result)


def repeat_rows(source: Expr, times: int) -> Expr:
    """Each row so many times in a row."""
    rows, columns = source.shape
    column = reshape(transpose(source), (columns * rows, 1))
    return transpose(reshape(column.broadcast((columns * rows, times)), (columns, rows * times)))


def convert(source: Expr) -> Expr:
    """Lets data move between lanes here, typically between a product's layout and a wide global access."""
    return Expr(tile.Convert(source.value, source.type).result)


def coalesce(source: Expr) -> Expr:
    """Makes global accesses to a product's result wide, with no exchange between warps."""
    return Expr(tile.Coalesce(source.value, source.type).result)


def stripe(source: Expr) -> Expr:
    """Gives each thread whole columns, so that taking rows apart and joining them moves nothing."""
    return Expr(tile.Stripe(source.value, source.type).result)


def as_index(number: Expr) -> Expr:
    """An integer of either width as an i32. One that does not fit stays out of every range."""
    return number if number.element == integer(32) else clamp(number, -1, 2**31 - 1).to(integer(32))


@dataclass(frozen=True)
class Box:
    value: ir.Value

    def load(self, shape: Shape | None = None) -> Expr:
        """As a tile whose rows are the box's last axis, unless `shape` says otherwise."""
        *outer, last = contents(self.value.type).shape
        return Expr(tile.Load(self.value, _tensor(shape or (prod(outer), last), element_type(self.value))).result)

    def store(self, value: Expr) -> None:
        tile.Store(value.value, self.value)

    def store_strided(self, value: Expr, member: int) -> None:
        tile.StoreStrided(value.value, self.value, member)

    def cached(self, percent: int) -> "Box":
        """For a buffer of which only so much should stay in the L2 cache. See `tile.View`."""
        tile.view_of(self.value).cached_percent = percent
        return self

    def discard(self) -> None:
        """After its last use, where the hardware can. See `tile.Discard`."""
        if has_whole_lines(tile.view_of(self.value)):
            tile.Discard(self.value)


@contextmanager
def prefetching_loop(
    start: Operand, stop: Operand, step: Operand, boxes: Callable[[Expr], Sequence[Box]], carry: Sequence[Variable]
) -> Iterator[tuple[Expr, list[Expr]]]:
    """A `loop` that also gives each step the tiles in its `boxes`, which it loads into registers a step early."""
    ahead = [Variable(box.load()) for box in boxes(lift(start))]
    with loop(start, stop, step, carry=[*carry, *ahead]) as counter:
        tiles = [each.snapshot() for each in ahead]
        for variable, box in zip(ahead, boxes(counter + step), strict=True):
            variable.set(box.load())
        yield counter, tiles


@dataclass(frozen=True)
class Buffer:
    """A kernel's argument in global memory."""

    value: ir.Value

    @property
    def element(self) -> ir.Type:
        return self.value.type.element_type

    def size(self, axis: int) -> Expr:
        return Expr(tile.Size(self.value, axis, integer(32)).result)

    def box(self, origins: Sequence[Operand], extents: Sequence[int], limits: Mapping[int, Operand] = {}) -> Box:
        """`limits` cuts the box short of the buffer's edge, on the axes that it names."""
        return self.listed_box(None, origins, extents, limits)

    def sequence_box(self, origins: Sequence[Operand], extents: Sequence[int], stop: Operand) -> Box:
        """The rows before `stop`, if the first axis merges batch and length, and they all lie in one sequence.

        Where there are gaps between the sequences, as in x[:, a:b], this allows TMA and spares divisions.
        """
        whole = Buffer(unmerged(self.value))
        if uneven_axes(self.value) != [0] or whole.value.type.rank != len(extents) + 1:
            return self.box(origins, extents, {0: stop})
        first, length = lift(origins[0]), maximum(whole.size(1), 1)
        sequence, row = first // length, first % length
        return whole.box([sequence, row, *origins[1:]], [1, *extents], {1: stop - (first - row)})

    def listed_box(
        self,
        rows: "Buffer | Shared | None",
        origins: Sequence[Operand],
        extents: Sequence[int],
        limits: Mapping[int, Operand] = {},
    ) -> Box:
        """A box whose first axis runs along `rows`: i32 places on the buffer's first axis, in a vector or a column."""
        starts = [lift(origin).value for origin in origins]
        stops = [lift(limit).value for _, limit in sorted(limits.items())]
        type_ = BoxType.get(_tensor(extents, self.element))
        return Box(
            tile.View(self.value, starts, stops, rows and rows.value, tuple(sorted(limits)), result=type_).result
        )

    def read(self, *position: Operand) -> Expr:
        """One element; zero if it lies outside the buffer."""
        return Expr(tile.Load(self.box(position, [1] * len(position)).value, self.element).result)

    def gather(self, rows: Expr, column: Operand, columns: int) -> Expr:
        type_ = _tensor((rows.shape[0], columns), self.element)
        return Expr(tile.Gather(self.value, as_index(rows).value, lift(column).value, type_).result)

    def scatter(self, places: Expr, values: Expr) -> None:
        tile.Scatter(self.value, places.value, values.value)

    def atomic_add(self, places: Expr, values: Operand) -> Expr:
        """What each place held before."""
        added = lift(values).broadcast(places.shape)
        return Expr(tile.AtomicAdd(self.value, places.value, added.value, added.type).result)


@dataclass(frozen=True)
class Shared:
    value: ir.Value

    @classmethod
    def allocate(cls, shape: Shape, element: ir.Type) -> "Shared":
        return cls(tile.Alloc(tile.UNPLACED, SharedType.get(_tensor(shape, element))).result)

    @property
    def shape(self) -> Shape:
        return shape_of(self.value)

    @property
    def element(self) -> ir.Type:
        return element_type(self.value)

    @property
    def T(self) -> "Shared":
        return Shared(tile.Transpose(self.value, SharedType.get(_tensor(self.shape[::-1], self.element))).result)

    def load(self) -> Expr:
        return Expr(tile.Load(self.value, contents(self.value.type)).result)

    def part(self, offsets: Shape, shape: Shape) -> Expr:
        return Expr(tile.LoadPart(self.value, offsets, _tensor(shape, self.element)).result)

    def lookup(self, places: Expr) -> Expr:
        type_ = _tensor(places.shape, self.element) if places.shape else self.element
        return Expr(tile.Lookup(self.value, places.value, type_).result)

    def scatter(self, places: Expr, values: Expr) -> None:
        tile.Scatter(self.value, places.value, values.value)

    def store(self, source: Expr | Box) -> None:
        (tile.Copy if isinstance(source, Box) else tile.Store)(source.value, self.value)

    def load_strided(self, run: int, member: int) -> Expr:
        """Row `member` of each `run` consecutive rows."""
        rows, columns = self.shape
        return Expr(tile.LoadStrided(self.value, member, _tensor((rows // run, columns), self.element)).result)

    def store_strided(self, value: Expr, member: int) -> None:
        """Into the rows that `load_strided` reads."""
        tile.StoreStrided(value.value, self.value, member)


class Ring:
    def __init__(self, depth: int, shape: Shape, element: ir.Type) -> None:
        here = ir.InsertionPoint.current.block.owner
        team = here if isinstance(here, tile.Team) else tile.team_of(here)
        with ir.InsertionPoint.at_block_begin(team.block):
            self.value = tile.Ring(depth, tile.UNPLACED, RingType.get(_tensor(shape, element))).result

    @contextmanager
    def produce(self, shape: Shape | None = None) -> Iterator[Shared]:
        """`shape` is that of this use's slot, if it is smaller than the ring's."""
        self._slot_type = SharedType.get(_tensor(shape or shape_of(self.value), element_type(self.value)))
        body = tile.Produce(self.value).body.blocks.append(self._slot_type)
        with ir.InsertionPoint(body):
            yield Shared(body.arguments[0])

    def fill(self, box: Box, shape: Shape | None = None) -> None:
        with self.produce(shape) as slot:
            slot.store(box)

    def consume(self) -> Shared:
        return Shared(tile.Consume(self.value, self._slot_type).result)

    def release(self) -> None:
        tile.Release(self.value)

    def take(self) -> Expr:
        """The next slot, moved to registers and given back at once."""
        taken = self.consume().load()
        self.release()
        return taken


@dataclass(frozen=True)
class Pending:
    """A product in flight."""

    value: ir.Value

    def wait(self) -> Expr:
        return Expr(tile.Wait(self.value, self.value.type).result)


@dataclass(frozen=True)
class Multiplier:
    """A schedule's choice of matrix instruction and warp split. Calling it starts `a @ b + accumulator`."""

    instruction: str
    column_warps: int = 1

    @property
    def method(self) -> Method:
        return METHODS[self.instruction]

    def __call__(self, a: Expr | Shared, b: Expr | Shared, accumulator: Expr | Pending | None = None) -> Pending:
        return self._start(a, b, accumulator, b.shape[1])

    def blockwise(self, blocks: Expr, b: Expr | Shared, accumulator: Expr | None = None) -> Expr:
        """For a block-diagonal `a`, given as its `blocks` one below another. Each warp has one."""
        return self._start(blocks, b, accumulator, b.shape[1], "a").wait()

    def diagonal_blocks(self, a: Expr, b: Expr | Shared) -> Expr:
        """Those of `a @ b`, one below another. Each warp has one."""
        warps = a.shape[0] // INSTRUCTIONS[self.instruction].m
        return self._start(a, b, None, b.shape[1] // warps, "result").wait()

    def _start(
        self, a: Expr | Shared, b: Expr | Shared, accumulator: Expr | Pending | None, columns: int, diagonal: str = ""
    ) -> Pending:
        operands = a.value, b.value, None if accumulator is None else accumulator.value
        result = _tensor((a.shape[0], columns), ir.F32Type.get())
        return Pending(tile.Mma(*operands, self.instruction, self.column_warps, diagonal, result).result)


@dataclass(frozen=True)
class PriorityMultiplier(Multiplier):
    """Staggers the warps of a scheduler: one that multiplies goes first, and the others' softmax fills its gaps."""

    priority: int = 1

    def __call__(self, a: Expr | Shared, b: Expr | Shared, accumulator: Expr | Pending | None = None) -> Pending:
        if not self.priority:
            return super().__call__(a, b, accumulator)
        tile.SetPriority(self.priority)
        product = super().__call__(a, b, accumulator)
        tile.SetPriority(0)
        return product
