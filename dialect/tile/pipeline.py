"""Rings: shared tiles that are filled ahead of their use.

In program order, `produce` fills a slot, `consume` takes it and `release` gives it back. A producer never depends on
what consumers compute, so the `tile-pipeline` pass may run it early, or on other warps.
"""

from collections.abc import Iterator
from functools import cmp_to_key
from itertools import cycle

from trilith.dialect.definition import Region, Result, Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ancestors, lies_between, producer, users
from trilith.dialect.tile.compute import Transpose
from trilith.dialect.tile.matrix import Mma
from trilith.dialect.tile.memory import UNPLACED
from trilith.dialect.tile.structure import KernelOp, Role, Team
from trilith.dialect.tile.types import RingType, SharedType, Tile, bytes_of, contents, element_type, require_kind


class Ring(KernelOp, dialect=Tile, name="ring", effects=Effects(allocates="result")):
    depth: int
    offset: int = UNPLACED
    result: Result

    def check(self) -> None:
        require_kind(self.result, "the result", RingType)
        require(self.depth >= 1, f"depth must be at least 1, found {self.depth}")
        require(isinstance(self.parent.opview, Team), "must stand directly in its kernel")


def ring_of(value: Value) -> Ring:
    ring = producer(value)
    require(isinstance(ring, Ring), f"needs the result of a 'tile.ring', found {value.type}")
    assert isinstance(ring, Ring)
    return ring


def require_slot(ring: Value, slot: Value) -> None:
    """A use may take a smaller tile than the ring's, such as the short last tile of a loop."""
    require_kind(slot, "a slot", SharedType)
    largest = ring_of(ring).result
    fits = element_type(slot) == element_type(largest) and bytes_of(slot) <= bytes_of(largest)
    require(fits, f"has a slot of type {slot.type}, which does not fit {contents(largest.type)}")


def _compare_places(first: ir.OpView, second: ir.OpView) -> int:
    return -1 if first.is_before_in_block(second) else 1


class RingOp(KernelOp, effects=Effects(synchronizes=Scope.WORKGROUP)):
    ring: Value

    def turns(self) -> list["RingOp"]:
        """The ring's ops in this op's block, in order."""
        block = self.operation.block
        found = [op for op in users(self.ring) if isinstance(op, RingOp) and op.operation.block == block]
        return sorted(found, key=cmp_to_key(_compare_places))

    def check(self) -> None:
        ring_of(self.ring)
        turns = self.turns()
        ordered = all(isinstance(op, kind) for op, kind in zip(turns, cycle((Produce, Consume, Release))))
        require(ordered and len(turns) % 3 == 0, "needs produce, consume and release to follow in turn in one block")


class Produce(
    RingOp,
    dialect=Tile,
    name="produce",
    traits=[ir.NoTerminatorTrait],
    effects=Effects(writes="ring", synchronizes=Scope.WORKGROUP, recursive=True),
):
    """Fills the next slot, which is the body's argument: by one `copy`, or by any computation that stores to it."""

    body: Region

    @property
    def block(self) -> ir.Block:
        return self.body.blocks[0]

    @property
    def slot(self) -> Value:
        return self.block.arguments[0]

    def partners(self) -> tuple["Consume", "Release"]:
        turns = self.turns()
        position = turns.index(self)
        return turns[position + 1], turns[position + 2]

    def check(self) -> None:
        super().check()
        require(len(self.block.arguments) == 1, "needs the slot as its body's one argument")
        require_slot(self.ring, self.slot)
        require(not any(isinstance(op, Produce) for op in ancestors(self)), "cannot stand inside another produce")
        require(
            not any(isinstance(op, Role) for op in ancestors(self)), "cannot stand in a role, which scheduling makes"
        )
        consume, release = self.partners()
        require(consume.results[0].type == self.slot.type, "has a slot of another type than its consume")
        again = any(isinstance(user, Produce) and lies_between(user, self, release) for user in users(self.ring))
        require(not again, "has its ring used again before the release")
        in_time = all(lies_between(reader, consume, release) for reader in _readers(consume.results[0]))
        require(in_time, "has its slot used after the release")


def _readers(shared: Value) -> Iterator[ir.OpView]:
    for user in users(shared):
        if isinstance(user, Transpose):
            yield from _readers(user.result)
        else:
            yield user.end() if isinstance(user, Mma) else user


class Consume(RingOp, dialect=Tile, name="consume"):
    """Waits for the oldest slot that has not been consumed."""

    result: Result

    def check(self) -> None:
        super().check()
        require_slot(self.ring, self.result)


class Release(RingOp, dialect=Tile, name="release"):
    """Ends the use of the consumed slot. Every product that reads it must have been waited for."""
