"""Places tiles, rings and mbarriers in shared memory."""

from dataclasses import dataclass

from trilith.dialect import tile
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ancestors, ops_of, outer_ops_of, target_of, users, walk
from trilith.dialect.tile.types import bytes_of
from trilith.passes.base import Pass, PassError
from trilith.passes.rewriting import contains, is_loop
from trilith.passes.tile.shared_memory import MBARRIER_BYTES, Owner, footprint, owner_of, shared_operands

_SWIZZLE_PERIOD = 1024
_TICKET_BYTES = 4


@dataclass(frozen=True)
class Allocate(Pass):
    """Gives shared memory its offsets. Tiles that are never live together may share bytes."""

    name = "tile-allocate"

    def run(self, module: ir.Operation) -> None:
        for kernel in outer_ops_of(module, tile.Kernel):
            _allocate(kernel)


@dataclass(frozen=True)
class _Lifetime:
    first: int
    last: int
    role: int  # the first warp of the role that it is private to, or -1

    def meets(self, other: "_Lifetime") -> bool:
        return self.role != other.role or (self.first <= other.last and other.first <= self.last)


def _home(owner: Owner) -> ir.OpView:
    """Where it counts as declared. A ring whose slots are all named in one block is not filled ahead of that block."""
    slots = [op for op in users(owner.result) if isinstance(op, tile.Slot)]
    return slots[0] if len({slot.operation.block for slot in slots}) == 1 else owner


def _lifetimes(team: tile.Team) -> dict[Owner, _Lifetime]:
    ops = list(walk(team))
    position = {op: number for number, op in enumerate(ops)}
    last = {op: number + len(list(walk(op))) for number, op in enumerate(ops) if op.regions}
    moments: dict[ir.OpView, list[int]] = {op: [] for op in ops if isinstance(op, Owner)}
    homes = {owner: _home(owner) for owner in moments}
    for op in ops:
        for owner in map(owner_of, shared_operands(op)):
            # What is used in a loop or a role that it was declared outside of lives through all of it.
            around = [each for each in ancestors(op) if is_loop(each) or isinstance(each, tile.Role)]
            span = next((each for each in reversed(around) if not contains(each, homes[owner])), op)
            moments[owner] += [position[span], last.get(span, position[span])]
    lifetimes = {}
    for owner, found in moments.items():
        role = next((each for each in ancestors(owner) if isinstance(each, tile.Role)), None)
        forever = isinstance(owner, tile.Mbarriers) or (role is None and team.producer_registers)
        found = [0, len(ops)] if forever else found or [position[owner]]
        lifetimes[owner] = _Lifetime(min(found), max(found), -1 if role is None else role.first_warp)
    return lifetimes


def _alignment(owner: Owner) -> int:
    return MBARRIER_BYTES if isinstance(owner, tile.Mbarriers) else min(bytes_of(owner.result), _SWIZZLE_PERIOD)


def _allocate(kernel: tile.Kernel) -> None:
    """A workgroup parts in only one way, so all the ways start at offset 0."""
    needed, target = 0, target_of(kernel)
    for team in tile.teams_of(kernel):
        size = _place(team)
        if isinstance(team, tile.Teams):
            team.shared_bytes = -(-size // _SWIZZLE_PERIOD) * _SWIZZLE_PERIOD
            size = team.count * team.shared_bytes
        needed = max(needed, size)
    for ticket in ops_of(kernel, tile.Ticket):
        ticket.offset = -(-needed // _TICKET_BYTES) * _TICKET_BYTES
        needed = ticket.offset + _TICKET_BYTES
    if needed > target.shared_bytes:
        raise PassError(kernel, f"needs {needed} bytes of shared memory, and {target.name} has {target.shared_bytes}")
    kernel.shared_bytes = needed


def _place(team: tile.Team) -> int:
    """Gives the bytes that it takes."""
    lifetimes = _lifetimes(team)
    placed: dict[Owner, range] = {}
    for owner in sorted(lifetimes, key=lambda each: (-_alignment(each), -footprint(each))):
        size, alignment, offset = footprint(owner), _alignment(owner), 0
        taken = (span for other, span in placed.items() if lifetimes[other].meets(lifetimes[owner]))
        for span in sorted(taken, key=lambda span: span.start):
            if span.start < offset + size and offset < span.stop:
                offset = -(-span.stop // alignment) * alignment
        placed[owner] = range(offset, offset + size)
    for owner, span in placed.items():  # Not sooner: an op's hash changes with its attributes.
        owner.offset = span.start
    return max((span.stop for span in placed.values()), default=0)
