"""Two launches as one, where the second waits for flags that the first raises.

    ticket < leaders:  teams take the first launch's workgroups in turn, as many side by side as fit
    the others:        each is a workgroup of the second launch

No workgroup waits for one with a later ticket, so the launch ends however few of them the chip has room for.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import prod

from trilith.dialect import plan, tile
from trilith.dialect.definition import Value
from trilith.dialect.function import functions_of
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.structure import ops_of, outer_ops_of, target_of, unused_symbol
from trilith.dialect.tile.flags import ITEM_COUNTER
from trilith.language.arithmetic import Expr, ceil_div, either, lift, loop, maximum, minimum, when, where
from trilith.language.tiles import Buffer, Shared, full, iota, rematerialize, uniform, unsigned
from trilith.passes.base import Pass
from trilith.passes.rewriting import clone, erase

_SLACK = 2  # A team takes at most so many times its share of the items.
_STREAMED_ELEMENTS = 1024


@dataclass(frozen=True)
class Join(Pass):
    """Runs a kernel that has `beside` in one launch with the kernel before it, on multiprocessors of its own."""

    name = "tile-join"

    def run(self, module: ir.Operation) -> None:
        kernels = {kernel.sym_name: kernel for kernel in outer_ops_of(module, tile.Kernel)}
        joined: dict[tuple[str, str], str] = {}
        pairs = [pair for function in functions_of(module) for pair in pairwise(outer_ops_of(function, tile.Launch))]
        for first, second in [pair for pair in pairs if kernels[pair[1].kernel].beside and _fit(*pair)]:
            if (names := (first.kernel, second.kernel)) not in joined:
                joined[names] = _kernel(first.callee(), second.callee())
            _launch(first, second, joined[names])
        parts = {name for names in joined for name in names}
        erase([kernels[name] for name in parts - {op.kernel for op in outer_ops_of(module, tile.Launch)}])


def _flags(launch: tile.Launch, kind: type[tile.RaiseFlag | tile.AwaitFlag]) -> set[Value]:
    return {launch.arguments[op.flags.arg_number] for op in ops_of(launch.callee(), kind)}


def _fit(first: tile.Launch, second: tile.Launch) -> bool:
    leader, follower, raised = first.callee(), second.callee(), _flags(first, tile.RaiseFlag)
    are_teams = follower.all_warps % leader.warps == 0 and not (leader.producer_registers or leader.beside)
    return are_teams and len(raised) == 1 and raised == _flags(second, tile.AwaitFlag)


def _launch(first: tile.Launch, second: tile.Launch, name: str) -> None:
    leader, follower = first.callee(), second.callee()
    with ir.InsertionPoint(second), second.location:
        items, followers = Expr(first.blocks), Expr(second.blocks)
        free = Expr(plan.Multiprocessors(ir.IndexType.get()).result) - minimum(followers, follower.beside)
        leaders = minimum(maximum(free, 1), ceil_div(items, follower.all_warps // leader.warps))
        counts = [each.value for each in (leaders, items, followers)]
        tile.Launch((leaders + followers).value, [*first.arguments, *second.arguments, *counts], name)
    erase([first, second])


def _kernel(leader: tile.Kernel, follower: tile.Kernel) -> str:
    """It takes the arguments of both, and then the counts of leaders and of each launch's workgroups."""
    name = unused_symbol(follower.operation.parent, f"{leader.sym_name}__{follower.sym_name}")
    given = [*leader.block.arguments, *follower.block.arguments]
    with ir.InsertionPoint(follower), follower.location:
        block = tile.Kernel(name, follower.all_warps).body.blocks.append()
        mapping = {each: block.add_argument(each.type, each.location) for each in given}
        counts = [block.add_argument(integer(32), follower.location) for _ in range(3)]
    with ir.InsertionPoint(block), follower.location:
        leaders, items, followers = (unsigned(Expr(each)) for each in counts)
        flags = mapping[ops_of(leader, tile.RaiseFlag)[0].flags]
        ticket = unsigned(Expr(tile.Ticket(flags, tile.UNPLACED, integer(32)).result))
        leading, following = either(ticket < leaders)
        with leading, leader.location:
            teams = _teams(leader, follower.all_warps // leader.warps, mapping)
            with ir.InsertionPoint(teams.block):
                team = ticket * teams.count + unsigned(Expr(teams.block.arguments[0]))
                _take_items(leader, mapping, team, leaders * teams.count, items)
        with following, ir.InsertionPoint(_teams(follower, 1, mapping).block):
            _copy_body(follower, mapping, unsigned(ticket - leaders), followers)
    _stream_all_but_the_handover(block, teams)
    return name


def _take_items(kernel: tile.Kernel, mapping: dict[Value, Value], team: Expr, teams: Expr, items: Expr) -> None:
    """After its first item a team draws each from a counter, so that a fast one does not run ahead of the others.

    The last thread draws, while the first is raising the flag.
    """
    threads, turns = kernel.warps * target_of(kernel).lanes, _SLACK * ceil_div(items, teams)
    flags, coming = Buffer(mapping[ops_of(kernel, tile.RaiseFlag)[0].flags]), Shared.allocate((threads, 1), integer(32))
    coming.store(full(coming.shape, team))
    with loop(0, turns) as turn:
        rematerialize()
        with when((item := unsigned(uniform(coming.lookup(lift(threads - 1))))) < items):
            _copy_body(kernel, mapping, item, items)
            draws = (iota(coming.shape, 0) == threads - 1) & (turn + 1 < turns)
            coming.store(teams + flags.atomic_add(where(draws, ITEM_COUNTER, -1), 1))


def _stream_all_but_the_handover(block: ir.Block, leaders: tile.Teams) -> None:
    """What the leaders store has to stay in the L2 cache until it is read, so other large boxes leave it first."""
    handed_over = {op.destination for op in ops_of(leaders, tile.Store)} | {
        op.stride.whole for op in ops_of(leaders, tile.StoreStrided)
    }
    for view in ops_of(block, tile.View):
        if view.result not in handed_over and prod(view.extents) >= _STREAMED_ELEMENTS:
            view.cached_percent = 0


def _teams(kernel: tile.Kernel, count: int, mapping: dict[Value, Value]) -> tile.Teams:
    """With the kernel's rings, and with whatever else has been noted on it."""
    teams = tile.Teams(count, kernel.warps, kernel.producer_registers)
    for name, attribute in kernel.attributes.items():
        if name not in kernel.declared:
            teams.attributes[name] = attribute
    with ir.InsertionPoint(teams.body.blocks.append(integer(32))):
        for ring in ops_of(kernel, tile.Ring):
            clone(ring, mapping)
    return teams


def _copy_body(kernel: tile.Kernel, mapping: dict[Value, Value], number: Expr, count: Expr) -> None:
    block = ir.InsertionPoint.current.block
    for op in kernel.block.operations:
        if not isinstance(op, tile.Ring):
            clone(op, mapping)
    for kind, value in ((tile.ProgramId, number), (tile.ProgramCount, count)):
        for op in ops_of(block, kind):
            op.result.replace_all_uses_with(value.value)
            op.operation.erase()
