"""Inserts the barriers and proxy fences that shared memory and flags need, and no others.

Copies and signals are already in place, so what is left is to order accesses that overlap. The pass follows every
path through the kernel, puts a barrier before the first access that is not ordered after an earlier one, and repeats.
It then takes out each barrier that later ones have made needless.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from trilith.dialect import tile
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ancestors, ops_of, producer
from trilith.passes.base import Pass, PassError, mark_stage
from trilith.passes.rewriting import blocks_of, contains, is_loop
from trilith.passes.tile.shared_memory import Owner, footprint, moves_of, owner_of, shared_lists, shared_operands


@dataclass(frozen=True)
class Synchronize(Pass):
    """Puts a barrier, and a proxy fence where one is needed, between shared accesses that would race."""

    name = "tile-synchronize"

    def run(self, module: ir.Operation) -> None:
        for team in tile.all_teams(module):
            for op, sync in _plan(team).items():
                with ir.InsertionPoint(op), op.location:
                    if sync.fence:
                        tile.Fence()
                    tile.Barrier(within_warp=sync.scope == _Scope.WARP)
        mark_stage(module, "scheduled")


class _Scope(IntEnum):
    NONE = 0
    WARP = 1
    ALL = 2


class _Sync(NamedTuple):
    scope: _Scope
    fence: bool


_NO_SYNC = _Sync(_Scope.NONE, False)


@dataclass(frozen=True, eq=False)
class _Access:
    op: ir.OpView
    owner: Owner
    span: range
    writes: bool
    asynchronous: bool  # through the async proxy, which sees ordinary accesses only through a proxy fence
    warps: object  # equal for accesses in which each warp touches the same part, and a part of its own
    turn: Value | None  # the one slot that it concerns, where mbarriers order the turns of a ring
    begins: bool = True  # it must be ordered after earlier accesses
    ends: bool = True  # later accesses must be ordered after it
    _needed: "dict[_Access, _Sync]" = field(default_factory=dict)  # Each search for a hazard asks again.

    def needs(self, earlier: "_Access") -> _Sync:
        return self._needed.get(earlier) or self._needed.setdefault(earlier, self._compare(earlier))

    def _compare(self, earlier: "_Access") -> _Sync:
        overlap = self.span.start < earlier.span.stop and earlier.span.start < self.span.stop
        if not overlap or not (self.writes or earlier.writes) or {self.turn} != {earlier.turn}:
            return _NO_SYNC
        same_threads = (self is earlier and not isinstance(self.op, tile.Scatter)) or (
            self.owner == earlier.owner
            and isinstance(self.op, tile.AsyncCopy)
            and isinstance(earlier.op, tile.CopyWait)
        )
        if same_threads or _are_apart(self.op, earlier.op):
            return _NO_SYNC
        private = self.warps is not None and self.warps == earlier.warps
        return _Sync(_Scope.WARP if private else _Scope.ALL, self.asynchronous and not earlier.asynchronous)


class _Past(NamedTuple):
    """An access on some path to here, with the widest barrier since, and the widest since a fence."""

    access: _Access
    ordered: _Scope = _Scope.NONE
    fenced: _Scope = _Scope.NONE

    def after(self, sync: _Sync) -> "_Past":
        fenced = max(self.fenced, sync.scope) if sync.fence or self.fenced else _Scope.NONE
        return _Past(self.access, max(self.ordered, sync.scope), fenced)


@dataclass(frozen=True)
class _Step:
    op: ir.OpView
    accesses: list[_Access]
    bodies: list[list["_Step"]]


_Hazard: TypeAlias = tuple[_Access, _Access]


def _accesses(op: ir.OpView, team: tile.Team) -> Iterator[_Access]:
    for value in shared_operands(op):
        owner = owner_of(value)
        assert owner is not None
        if owner.offset == tile.UNPLACED:
            raise PassError(owner, "has no offset: run tile-allocate first")
        span = range(owner.offset, owner.offset + footprint(owner))
        if value in shared_lists(op):
            yield _Access(op, owner, span, False, False, "one" if team.all_warps == 1 else None, None)
            continue
        effects = op.effects()
        yield _Access(
            op,
            owner,
            span,
            writes=value in op.writes(),
            asynchronous=effects.async_proxy and not isinstance(owner, tile.Mbarriers),
            warps="one" if team.all_warps == 1 else _warp_parts(op, value, owner),
            turn=tile.storage_of(value) if isinstance(owner, tile.Ring) and team.producer_registers else None,
            begins=not effects.completes,
            ends=not effects.starts,
        )


def _are_apart(first: ir.OpView, second: ir.OpView) -> bool:
    """Whether two ops reach different rows of one tile."""
    if not all(isinstance(op, tile.LoadStrided | tile.StoreStrided) for op in (first, second)):
        return False
    one, other = first.stride, second.stride
    return bool(one.whole == other.whole and one.run == other.run and one.member != other.member)


def _warp_parts(op: ir.OpView, shared: Value, owner: Owner) -> object:
    is_own_block = isinstance(op, tile.Mma) and op.block_diagonal and shared == op.b and shared != op.a
    if not (is_own_block or isinstance(op, tile.Load | tile.LoadStrided | tile.StoreOp)):
        return None
    layout = moves_of(op)[-1].layout
    while isinstance(view := producer(shared), tile.Transpose):
        shared, layout = view.source, layout.transposed()
    return (owner.offset, shared.type, layout.warps) if all(layout.warps) else None


def _steps(block: ir.Block, team: tile.Team) -> list[_Step]:
    steps = (
        _Step(op, list(_accesses(op, team)), [_steps(inner, team) for inner in blocks_of(op)])
        for op in block.operations
    )
    return [step for step in steps if step.accesses or any(step.bodies) or isinstance(step.op, tile.RaiseFlag)]


def _follow(
    steps: list[_Step], past: list[_Past], syncs: dict[ir.OpView, _Sync], fences: bool
) -> Generator[_Hazard, None, list[_Past]]:
    """Carries the accesses made so far through `steps`, and yields each pair that is left unordered.

    An access is forgotten once all are ordered after it, by a fence too if the kernel may need `fences`.
    """
    for step in steps:
        if sync := syncs.get(step.op):
            settles_all = sync.scope == _Scope.ALL and (sync.fence or not fences)
            past = [] if settles_all else [each.after(sync) for each in past]
            past = [each for each in past if (each.fenced if fences else each.ordered) < _Scope.ALL]
        for access in step.accesses:
            for each in past if access.begins else ():
                needed = access.needs(each.access)
                if needed.scope > (each.fenced if needed.fence else each.ordered):
                    yield each.access, access
        past = past + [_Past(access) for access in step.accesses if access.ends]
        for _ in range(2 if is_loop(step.op) else 1) if step.bodies else ():
            ends = []
            for body in step.bodies:
                ends += yield from _follow(body, past, syncs, fences)
            past = past if isinstance(step.op, tile.Role) else list(dict.fromkeys(past + ends))
    return past


def _any_asynchronous(steps: list[_Step]) -> bool:
    own = any(access.asynchronous for step in steps for access in step.accesses)
    return own or any(_any_asynchronous(body) for step in steps for body in step.bodies)


def _plan(team: tile.Team) -> dict[ir.OpView, _Sync]:
    """The synchronization to put before each op."""
    steps = _steps(team.block, team)
    fences = _any_asynchronous(steps)

    def first_hazard(syncs: dict[ir.OpView, _Sync]) -> _Hazard | None:
        return next(_follow(steps, [], syncs, fences), None)

    # One thread raises a flag, for the global stores of all. A fence for the next piece of work costs least here.
    required = dict.fromkeys(ops_of(team, tile.RaiseFlag), _Sync(_Scope.ALL, fences))
    syncs: dict[ir.OpView, _Sync] = dict(required)
    while found := first_hazard(syncs):
        earlier, later = found
        apart = [op for op in (later.op, *ancestors(later.op)) if not contains(op, earlier.op)]
        apart = apart or [later.op]  # A scatter in a loop races with itself.
        place = ops_of(team, tile.Role)[0] if isinstance(apart[-1], tile.Role) else apart[-1]
        needed, present = later.needs(earlier), syncs.get(place, _NO_SYNC)
        syncs[place] = _Sync(max(needed.scope, present.scope), needed.fence or present.fence)
    for place in [op for op in syncs if op not in required]:
        without = {op: sync for op, sync in syncs.items() if op != place}
        if not first_hazard(without):
            syncs = without
    return syncs
