"""A kernel together with what one launch gives it: the memory that it touches, and tidying the two as one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from trilith.dialect import tile
from trilith.dialect.definition import Value, written_by
from trilith.dialect.mlir import ir, passmanager
from trilith.dialect.plan import allocation_of
from trilith.dialect.structure import ancestors, users, walk
from trilith.dialect.tile.memory import unmerged
from trilith.dialect.tile.types import is_tile
from trilith.language.arithmetic import lift
from trilith.passes.rewriting import LOOP_BOUNDS, blocks_of, is_control_flow, is_loop, terminator
from trilith.passes.tile.fuse.indices import Indices
from trilith.passes.tile.fuse.sizes import Sizes


def box_of(access: tile.Load | tile.Store) -> Value:
    return access.source if isinstance(access, tile.Load) else access.destination


@dataclass(frozen=True)
class Launched:
    kernel: tile.Kernel
    blocks: Value
    passed: Sequence[Value]
    sizes: Sizes

    @cached_property
    def indices(self) -> Indices:
        return Indices(self.kernel, self.blocks, self.passed, self.sizes)

    @cached_property
    def reads(self) -> set[Value]:
        return {memory for memory, _, writes in self._accesses if not writes}

    @cached_property
    def writes(self) -> set[Value]:
        return {memory for memory, _, writes in self._accesses if writes}

    @property
    def updates(self) -> list[Value]:
        """What it both reads and writes, in the order of its arguments."""
        return [each for each in dict.fromkeys(map(allocation_of, self.passed)) if each in self.reads & self.writes]

    def allocation(self, buffer: Value) -> Value:
        return allocation_of(self.passed[unmerged(buffer).arg_number])

    def accesses(self, memory: Value) -> list[ir.OpView]:
        """In the order of the program."""
        found = {op.operation for each, op, _ in self._accesses if each == memory}
        return [op for op in walk(self.kernel) if op.operation in found]

    def moves_tiles(self, memory: Value) -> bool:
        """Whether it reaches `memory` only by loading and storing boxes as tiles, under no more than control flow."""
        ops = [op for each, op, _ in self._accesses if each == memory]
        is_plain = all(type(op) is tile.Store or (isinstance(op, tile.Load) and is_tile(op.result)) for op in ops)
        holders = (holder for op in ops for holder in takewhile(lambda each: each != self.kernel, ancestors(op)))
        return (
            is_plain and all(map(is_control_flow, holders)) and all(tile.view_of(box_of(op)).rows is None for op in ops)
        )

    def conflicts(self, other: "Launched") -> set[Value]:
        """The memory that one of the two writes, and the other touches."""
        return self.writes & (other.reads | other.writes) | self.reads & other.writes

    def copied(self) -> "Launched":
        """With a kernel of its own, since other launches may share this one."""
        return replace(self, kernel=self.kernel.operation.clone(ir.InsertionPoint(self.kernel)).opview)

    def tidied(self) -> "Launched":
        """Rewrites the kernel for this launch alone. It takes no constant, nothing twice and nothing needless."""
        block, firsts = self.kernel.block, dict[object, Value]()
        for loop in [op for op in walk(self.kernel) if is_loop(op) and self._runs_once(op)]:
            _inline(loop)
        for argument, value in zip(block.arguments, self.passed, strict=True):
            number = None if isinstance(value.type, ir.MemRefType) else self.sizes.of(value)
            if number is not None and number.constant is not None and abs(number.constant) < 2**31:
                with ir.InsertionPoint.at_block_begin(block), self.kernel.location:
                    argument.replace_all_uses_with(lift(number.constant).value)
            elif (first := firsts.setdefault(self._key(value), argument)) != argument:
                argument.replace_all_uses_with(first)
        manager = passmanager.PassManager.parse("any(canonicalize,cse)")
        manager.enable_verifier(False)
        manager.run(self.kernel.operation)
        passed = list(self.passed)
        for position in reversed(range(len(passed))):
            if not users(self.kernel.block.arguments[position]):
                self.kernel.block.erase_argument(position)
                del passed[position]
        return replace(self, passed=passed)

    def _key(self, value: Value) -> object:
        if not isinstance(value.type, ir.MemRefType):
            return self.sizes.of(value)
        return allocation_of(value), value.type, tuple(self.sizes.shape(value))

    def _runs_once(self, loop: ir.OpView) -> bool:
        start, stop, step = map(self.indices.of, list(loop.operands)[:LOOP_BOUNDS])
        return 0 < ((stop - start).constant or 0) <= (step.constant or 0)

    @cached_property
    def _accesses(self) -> list[tuple[Value, ir.OpView, bool]]:
        """Each allocation with an op that reaches it, and whether that op writes."""

        def through(value: Value) -> Iterator[tuple[ir.OpView, bool]]:
            for op in users(value):
                if isinstance(op, tile.View):
                    yield from through(op.result) if op.buffer == value else [(op, False)]
                elif isinstance(op, tile.Merge):
                    yield from through(op.result)
                elif not isinstance(op, tile.Size):
                    yield op, value in written_by(op)
                    yield from [(op, False)] if isinstance(op, tile.AtomicAdd) else ()

        pairs = zip(self.kernel.block.arguments, self.passed, strict=True)
        buffers = [(each, allocation_of(value)) for each, value in pairs if isinstance(value.type, ir.MemRefType)]
        return [(memory, *access) for argument, memory in buffers for access in through(argument)]


def _inline(loop: ir.OpView) -> None:
    [body], operands = blocks_of(loop), list(loop.operands)
    for argument, value in zip(body.arguments, [operands[0], *operands[LOOP_BOUNDS:]], strict=True):
        argument.replace_all_uses_with(value)
    for result, value in zip(loop.results, terminator(body).operands, strict=True):
        result.replace_all_uses_with(value)
    for op in list(body.operations)[:-1]:
        op.operation.move_before(loop.operation)
    loop.operation.erase()
