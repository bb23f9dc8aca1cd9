"""What the passes know about shared memory: which op owns the bytes behind a value, and how many they are."""

from typing import Any, TypeAlias

from trilith.dialect import tile
from trilith.dialect.definition import Value
from trilith.dialect.structure import producer
from trilith.dialect.tile.types import MbarriersType, RingType, SharedType, bytes_of
from trilith.passes.base import PassError

Owner: TypeAlias = tile.Alloc | tile.Ring | tile.Mbarriers

MBARRIER_BYTES = 8


def owner_of(value: Value) -> Owner | None:
    """None for a value that is not in shared memory."""
    if not isinstance(value.type, SharedType | RingType | MbarriersType):
        return None
    op = producer(value)
    if isinstance(op, tile.Slot | tile.Transpose):
        return owner_of(op.operands[0])
    if not isinstance(op, Owner):
        raise PassError(op or value.owner.owner, "gives shared memory that cannot be traced: run tile-pipeline first")
    return op


def footprint(owner: Owner) -> int:
    if isinstance(owner, tile.Mbarriers):
        return owner.depth * MBARRIER_BYTES
    return bytes_of(owner.result) * (owner.depth if isinstance(owner, tile.Ring) else 1)


def shared_operands(op: Any) -> list[Value]:
    """The shared memory that `op` touches. A wgmma goes on reading until its `wait`."""
    if isinstance(op, tile.Slot | tile.Transpose):
        return []
    if isinstance(op, tile.Wait):
        return _in_flight(producer(op.product))
    return [value for value in op.operands if owner_of(value) is not None]


def _in_flight(op: Any) -> list[Value]:
    if not isinstance(op, tile.Mma) or op.instruction != "wgmma":
        return []
    return shared_operands(op) + ([] if op.accumulator is None else _in_flight(producer(op.accumulator)))
