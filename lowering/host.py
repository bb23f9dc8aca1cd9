"""Building the host's side of a program: buffers, checks on sizes, and kernels with their launches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from math import prod
from typing import Any, TypeVar

from trilith.dialect import plan, tile
from trilith.dialect.definition import Value
from trilith.dialect.locations import authoring
from trilith.dialect.mlir import ir
from trilith.dialect.naming import name_values
from trilith.dialect.scalars import integer
from trilith.dialect.strides import free_axes, grouped, is_strided, merged_type
from trilith.dialect.structure import emit, producer, target_of, unused_symbol, users
from trilith.dialect.tile.signs import is_unsigned
from trilith.language.arithmetic import Expr, Operand, clamp, lift, loop, minimum, where
from trilith.language.tiles import Buffer, program_count, program_id, unsigned

T = TypeVar("T")

ALL_NEIGHBOURS = 2**31 - 1


def index(number: Operand) -> Expr:
    return lift(number, ir.IndexType.get())


def size(buffer: Value, axis: int) -> Expr:
    if not buffer.type.is_dynamic_dim(axis):
        return index(buffer.type.shape[axis])
    if isinstance(view := producer(buffer), plan.Reshape):  # Asking the view would keep a fused buffer allocated.
        return Expr(view.sizes[sum(map(buffer.type.is_dynamic_dim, range(axis)))])
    return Expr(emit("memref.dim", [buffer, index(axis).value], [ir.IndexType.get()]).result)


def memref_type(like: ir.Type) -> ir.Type:
    return ir.MemRefType.get(like.shape, like.element_type)


def allocate(like: ir.Type, sizes: Sequence[Expr]) -> Value:
    """A buffer for a tensor of type `like`. `sizes` covers its leading axes, up to the last dynamic one."""
    dynamic = [each.value for axis, each in enumerate(sizes) if like.is_dynamic_dim(axis)]
    segments = ir.DenseI32ArrayAttr.get([len(dynamic), 0])
    return emit("memref.alloc", dynamic, [memref_type(like)], operandSegmentSizes=segments).result


def is_last_reader(op: Any, buffer: Value) -> bool:
    """Whether `op` may overwrite `buffer`: the program made it, `op` takes it once, and no later op does."""
    later = [user for user in users(buffer) if not user.operation.is_before_in_block(op)]
    return producer(buffer) is not None and later == [op]


def runtime_assert(condition: Expr, message: str) -> None:
    emit("cf.assert", [condition.value], [], msg=ir.StringAttr.get(message))


def multiprocessors() -> Expr:
    return Expr(plan.Multiprocessors(ir.IndexType.get()).result)


def turns(count: Expr) -> Expr:
    """The kernels that take this number run `count` times over, one after another. See `plan.Turn`."""
    return Expr(plan.Turn(count.value, ir.IndexType.get()).result)


def _merged(buffer: Value, groups: Sequence[int]) -> Value:
    """`buffer` with its axes merged, in groups of these lengths."""
    dynamic = [axes for axes in grouped(groups) if any(map(buffer.type.is_dynamic_dim, axes))]
    sizes = [index(prod(size(buffer, axis) for axis in axes)).value for axes in dynamic]
    stated = tuple(groups) if is_strided(buffer.type) else ()
    return plan.Reshape(buffer, sizes, merged_type(buffer.type, groups), stated).result


def _even_parts(axes: range, free: Sequence[int]) -> list[int]:
    """The lengths of the parts of a group of axes that each have one stride. A free axis ends a part."""
    ends = [axis + 1 for axis in axes[:-1] if axis in free]
    return [stop - start for start, stop in pairwise([axes.start, *ends, axes.stop])]


@dataclass(frozen=True)
class Workgroup:
    """How a kernel occupies the chip. A persistent kernel has just enough workgroups to fill it, and they loop.

    On a chip with several L2 caches, each run of `neighbours` consecutive items is served by one of them. A run is cut
    to one cache's share of all the items, so `ALL_NEIGHBOURS` gives each cache one range.
    """

    warps: int
    producer_registers: int = 0
    resident: int = 1
    persistent: bool = False
    neighbours: int = 1


def _item_at(turn: Expr, items: Expr, neighbours: int, caches: int) -> Expr:
    """Turns go to the caches in rotation. Items too few to give each cache a run keep their order."""
    run = clamp(items // caches, 1, neighbours)
    within = turn % (run * caches)
    return where(turn < items - items % (run * caches), turn - within + within % caches * run + within // caches, turn)


class KernelScope:
    """A kernel being written. Whatever it takes from the host becomes an argument."""

    item: Expr  # the number of the piece of work at hand

    def __init__(self, block: ir.Block, host_point: ir.InsertionPoint) -> None:
        self._block, self._host_point = block, host_point
        self.passed: list[Value] = []
        self._reused: dict[object, Any] | None = None

    def reuse_arguments(self) -> None:
        """For a body that asks for the same buffers and numbers in many places: each becomes one argument."""
        self._reused = {}

    def _once(self, make: Callable[..., T], *key: Any) -> T:
        made = {} if self._reused is None else self._reused
        if key not in made:
            made[key] = make(*key)
        found: T = made[key]
        return found

    def _argument(self, value: Value, type_: ir.Type) -> Value:
        self.passed.append(value)
        return self._block.add_argument(type_, self._block.owner.location)

    def buffer(self, value: Value, *merge: int) -> Buffer:
        """`merge` gives the lengths of the groups of leading axes that become one axis each."""
        return self._once(self._buffer, value, *merge)

    def _buffer(self, value: Value, *merge: int) -> Buffer:
        if not merge:
            return Buffer(self._argument(value, value.type))
        groups = (*merge, *[1] * (value.type.rank - sum(merge)))
        parts = [_even_parts(axes, free_axes(value) if is_strided(value.type) else ()) for axes in grouped(groups)]
        with self._host_point:
            value = _merged(value, list(chain(*parts)))
        argument, left = self._argument(value, value.type), tuple(map(len, parts))
        if value.type.rank == len(groups):
            return Buffer(argument)
        with ir.InsertionPoint.at_block_begin(self._block):
            return Buffer(tile.Merge(argument, left, merged_type(value.type, left)).result)

    def start_beside(self, workgroups: int) -> None:
        """Asks for so many of its workgroups to run beside the launch before, whose flags it waits for."""
        self._block.owner.opview.beside = workgroups

    def number(self, value: Expr) -> Expr:
        """What the host knows of its sign, the kernel knows too."""
        return self._once(self._number, value.value)

    def _number(self, value: Value) -> Expr:
        argument = Expr(self._argument(value, integer(32)))
        with ir.InsertionPoint.at_block_begin(self._block):
            return unsigned(argument) if is_unsigned(value) else argument


class Host:
    """One function of a module, on its way from composite ops to launches."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._made: dict[object, Any] = {}
        self._kernels: dict[str, str] = {}  # their names, by their text
        self._dropped: list[Any] = []  # Were they freed, a body's old variables could name new values.
        self.target = target_of(function)

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Something that several ops may need, such as a workspace."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    @contextmanager
    def kernel(self, name: str, workgroup: Workgroup, items: Expr) -> Iterator[KernelScope]:
        """Launches a kernel whose body, the `with` block, runs once for each of `items` pieces of work."""
        with ir.InsertionPoint(self._function), authoring():
            op = tile.Kernel(name, workgroup.warps, workgroup.producer_registers, workgroup.resident, 0)
        scope = KernelScope(op.body.blocks.append(), ir.InsertionPoint.current)
        with ir.InsertionPoint(op.block), authoring() as names, ExitStack() as around:
            scope.item = program_id()
            if workgroup.persistent:
                scope.item = around.enter_context(loop(scope.item, scope.number(items), program_count()))
            if workgroup.neighbours > 1 and self.target.l2_caches > 1:
                scope.item = _item_at(scope.item, scope.number(items), workgroup.neighbours, self.target.l2_caches)
            yield scope
        name_values(op, names)
        blocks = minimum(items, multiprocessors() * workgroup.resident) if workgroup.persistent else items
        tile.Launch(blocks.value, scope.passed, self._keep(op))

    def adopt(self, kernel: tile.Kernel) -> str:
        """Copies another module's kernel into this one, and gives the name to launch."""
        return self._keep(kernel.operation.clone(ip=ir.InsertionPoint(self._function)).opview)

    def _keep(self, kernel: tile.Kernel) -> str:
        """The name to launch. A kernel that the function has already is dropped, so equal layers compile once."""
        text, name = kernel.get_asm(use_local_scope=True, assume_verified=True), kernel.sym_name
        if text in self._kernels:
            self._dropped.append(kernel.detach_from_parent())
            return self._kernels[text]
        kernel.sym_name = ""
        kernel.sym_name = self._kernels[text] = unused_symbol(self._function.operation.parent, name)
        return self._kernels[text]
