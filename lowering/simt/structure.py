"""Kernels, launches, roles and control flow."""

from dataclasses import replace
from itertools import chain, groupby

from trilith.dialect import plan, simt, tile
from trilith.dialect.layout import log2
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.simt.types import BUFFER, TENSOR_MAP, spelling
from trilith.dialect.structure import emit, ops_of, target_of, walk
from trilith.language.arithmetic import Expr, either, lift, sharing, when
from trilith.lowering.simt.arguments import Assumptions, Convention, Signature
from trilith.lowering.simt.thread import Thread, rule, thread_type, uniform
from trilith.passes.rewriting import blocks_of


def lower_kernel(kernel: tile.Kernel, assumptions: Assumptions) -> Convention:
    target = target_of(kernel)
    threads = kernel.all_warps * target.lanes
    with ir.InsertionPoint(kernel), kernel.location:
        block = simt.Kernel(kernel.sym_name, threads, kernel.shared_bytes, kernel.resident).body.blocks.append()
        signature = Signature(kernel, assumptions.equal_numbers, block)
        with ir.InsertionPoint(block), sharing():
            number = Expr(simt.ThreadId(integer(32)).result)
            warp = lift(0) if kernel.all_warps == 1 else uniform(number >> log2(target.lanes))
            thread = Thread(target, signature, number, warp, kernel.all_warps, values=dict(signature.scalars))
            thread.lower(kernel.block)
        if target.dependent_launch:
            _overlap_launches(block, bool(ops_of(kernel, tile.AwaitPrevious)), assumptions.follows_itself)
    return Convention(threads, kernel.shared_bytes, signature.sources, list(signature.tensor_maps))


def _overlap_launches(body: ir.Block, waits_by_itself: bool, follows_itself: bool) -> None:
    """The wait precedes the first global access, and after a wait a kernel that follows itself lets the next grid in.

    Another kernel's workgroups would go wherever room came free first, and some kernels then run slower. A body that
    waits by itself waits again at its end, so that no later grid can overtake the one before.
    """
    first = None if waits_by_itself else next(filter(_reaches_global_memory, body.operations), None)
    with ir.InsertionPoint(body if first is None else first):
        simt.GridWait()
    for wait in ops_of(body.owner, simt.GridWait) if follows_itself else ():
        with ir.InsertionPoint.after(wait):
            simt.LaunchDependents()


def _reaches_global_memory(op: ir.OpView) -> bool:
    operands = (value for each in chain([op], walk(op)) for value in each.operands)
    return any(spelling(value.type) in (BUFFER, TENSOR_MAP) for value in operands)


def lower_launch(launch: tile.Launch, convention: Convention) -> None:
    with ir.InsertionPoint(launch), launch.location:
        arguments = convention.host_arguments(list(launch.arguments))
        plan.Launch(launch.blocks, arguments, launch.kernel, convention.threads, convention.shared_bytes)


@rule(tile.Teams)
def _teams(op: tile.Teams, thread: Thread) -> None:
    team = lift(0)
    if op.count > 1:
        team = thread.warp >> log2(op.warps)
        thread = replace(
            thread,
            number=thread.number & (op.warps * thread.target.lanes - 1),
            warp=thread.warp & (op.warps - 1),
            warps=op.warps,
            barrier=team + 1,
            shared_start=team * op.shared_bytes,
        )
    thread.values[op.block.arguments[0]] = team
    thread.lower(op.block)


@rule(tile.Role)
def _role(op: tile.Role, thread: Thread) -> None:
    """ptxas honours setmaxnreg only if the roles are the arms of one if, so the first role lowers them all."""
    roles = sorted(ops_of(tile.team_of(op), tile.Role), key=lambda role: role.first_warp)
    if op == roles[0]:
        groups = [list(each) for _, each in groupby(roles, lambda role: role.first_warp // tile.WARPGROUP)]
        _lower_warpgroups(groups, min(role.registers for role in roles), thread)


def _lower_warpgroups(groups: list[list[tile.Role]], fewest: int, thread: Thread) -> None:
    """The roles in a group share warpgroups, and so their registers."""
    roles, *later = groups
    if later:
        here, there = either(thread.warp < later[0][0].first_warp)
        with here:
            _lower_warpgroups([roles], fewest, thread)
        with there:
            _lower_warpgroups(later, fewest, thread)
        return
    if registers := roles[0].registers:
        simt.SetRegisters(registers, increase=registers > fewest)
    for role in roles:
        own = replace(
            thread,
            number=thread.number - role.first_warp * thread.target.lanes,
            warp=thread.warp - role.first_warp,
            warps=role.warps,
            barrier=1 + role.first_warp // tile.WARPGROUP,
        )
        with when(own.warp < role.warps if role.first_warp % tile.WARPGROUP == 0 else own.warp == 0):
            own.lower(role.body.blocks[0])


@rule("scf")
def _control_flow(op: ir.OpView, thread: Thread) -> list[Expr]:
    operands = [thread[operand].value for operand in op.operands]
    lowered = emit(op.operation.name, operands, [thread_type(result) for result in op.results], len(op.regions))
    for old, region in zip(blocks_of(op), lowered.regions, strict=False):
        new = region.blocks.append(*map(thread_type, old.arguments), arg_locs=[each.location for each in old.arguments])
        thread.values.update(zip(old.arguments, map(Expr, new.arguments), strict=True))
        with ir.InsertionPoint(new):
            thread.lower(old)
    return [Expr(result) for result in lowered.results]


@rule(tile.Rematerialize)
def _rematerialize(op: tile.Rematerialize, thread: Thread) -> Thread:
    return replace(thread, number=thread.fresh_number(), zero=uniform(lift(0)))


@rule(tile.Uniform)
def _uniform(op: tile.Uniform, thread: Thread) -> Expr:
    return uniform(thread[op.value])


@rule(tile.Unsigned)
def _unsigned(op: tile.Unsigned, thread: Thread) -> Expr:
    return thread[op.value]


@rule(tile.ScheduleBarrier)
def _schedule_barrier(op: tile.ScheduleBarrier, thread: Thread) -> None:
    simt.ScheduleBarrier(thread[op.value].value)


@rule(tile.SetPriority)
def _set_priority(op: tile.SetPriority, thread: Thread) -> None:
    if thread.target.priorities:
        simt.SetPriority(op.level)


@rule(tile.ProgramId)
def _program_id(op: tile.ProgramId, thread: Thread) -> Expr:
    return Expr(simt.BlockId(integer(32)).result)


@rule(tile.ProgramCount)
def _program_count(op: tile.ProgramCount, thread: Thread) -> Expr:
    return Expr(simt.BlockCount(integer(32)).result)


@rule(tile.AwaitPrevious, tile.AdmitNext)
def _overlap(op: tile.AwaitPrevious | tile.AdmitNext, thread: Thread) -> None:
    if thread.target.dependent_launch:
        (simt.GridWait if isinstance(op, tile.AwaitPrevious) else simt.LaunchDependents)()
