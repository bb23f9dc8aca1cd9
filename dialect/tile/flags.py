"""Order among the workgroups of one launch, through words of global memory that start as zeros.

A workgroup may wait only for one that has started before it, since a later one may find no room on the chip. The
order of starting is what `tile.ticket` gives.
"""

from trilith.dialect.definition import Result, Value, require
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.scalars import element_bytes
from trilith.dialect.strides import is_strided
from trilith.dialect.structure import constant_of, target_of
from trilith.dialect.tile.memory import UNPLACED, View, require_buffer, view_of
from trilith.dialect.tile.structure import Kernel, KernelOp
from trilith.dialect.tile.types import BoxType, Tile, require_i32, require_kind

LINE_BYTES = 128  # of the L2 cache
ITEM_COUNTER, FIRST_FLAG = 1, 2  # Places among the flags. The first word counts the tickets.


class _FlagOp(KernelOp):
    flags: Value

    def check(self) -> None:
        require(target_of(self).flags, f"is not available on {target_of(self).name}")
        require_buffer(self.flags)
        found = self.flags.type
        is_vector = found.rank == 1 and str(found.element_type) == "i32" and not is_strided(found)
        require(is_vector, f"needs a contiguous vector of i32, found {found}")


class Ticket(
    _FlagOp, dialect=Tile, name="ticket", effects=Effects(reads="flags", writes="flags", synchronizes=Scope.WORKGROUP)
):
    """How many workgroups have come here before this one. They are counted in the first word, which is no flag."""

    offset: int = UNPLACED  # of the shared word through which one thread tells the others
    result: Result

    def check(self) -> None:
        super().check()
        require(isinstance(self.parent.opview, Kernel), "must stand directly in its kernel")
        require_i32(self.result, "the result")


class RaiseFlag(_FlagOp, dialect=Tile, name="raise_flag", effects=Effects(writes="flags", synchronizes=Scope.GRID)):
    """Shows all that the team has stored so far to whoever waits for the flag. A place outside the vector is none."""

    place: Value

    def check(self) -> None:
        super().check()
        require_i32(self.place, "the place")


class AwaitFlag(_FlagOp, dialect=Tile, name="await_flag", effects=Effects(reads="flags", synchronizes=Scope.GRID)):
    """Waits until the flag has been raised, unless its place is outside the vector.

    If there is a producer role, only that waits. The others are ordered after it by the next slot that they take.
    """

    place: Value

    def check(self) -> None:
        super().check()
        require_i32(self.place, "the place")


def has_whole_lines(view: View) -> bool:
    """Whether the box is made of lines of the cache, if its buffer starts on one."""
    memref, last = view.buffer.type, len(view.extents) - 1
    edges = memref.shape[last], view.extents[last], constant_of(view.origins[last])
    is_plain = view.rows is None and last not in view.limited and not is_strided(memref)
    return is_plain and all(edge is not None and edge * element_bytes(memref) % LINE_BYTES == 0 for edge in edges)


class Discard(KernelOp, dialect=Tile, name="discard", effects=Effects(writes="box")):
    """Nothing will read the box again, so the cache need not write it to memory. Its elements become undefined.

    Its buffer must be one that the program allocates, since those start on a line of the cache.
    """

    box: Value

    def check(self) -> None:
        require(target_of(self).flags, f"is not available on {target_of(self).name}")
        require_kind(self.box, "the box", BoxType)
        require(has_whole_lines(view_of(self.box)), f"needs a box of whole lines of {LINE_BYTES} bytes")
