"""Barriers, fences and mbarriers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from trilith.dialect import simt, tile
from trilith.dialect.definition import Value
from trilith.dialect.scalars import integer
from trilith.dialect.structure import producer
from trilith.language.arithmetic import Expr, when
from trilith.lowering.simt.thread import Thread, rule
from trilith.passes.tile.shared_memory import MBARRIER_BYTES


@contextmanager
def in_leader(thread: Thread) -> Iterator[None]:
    """Code for the first warp of the role."""
    with nullcontext() if thread.warps == 1 else when(thread.warp == 0):
        yield


@contextmanager
def in_one_lane() -> Iterator[None]:
    with when(Expr(simt.Elect(integer(1)).result)):
        yield


def lap_and_slot(count: Value, depth: int, thread: Thread) -> tuple[Expr, Expr]:
    turn = thread[count] & 2**31 - 1  # With the top bit known, a division by 7 takes two instructions and not five.
    return turn // depth, turn % depth


def mbarrier_address(mbarriers: Value, count: Value, thread: Thread) -> Expr:
    return thread[mbarriers] + lap_and_slot(count, producer(mbarriers).depth, thread)[1] * MBARRIER_BYTES


@rule(tile.Barrier)
def _barrier(op: tile.Barrier, thread: Thread) -> None:
    if op.within_warp or thread.warps == 1:
        simt.WarpBarrier()
    elif isinstance(thread.barrier, Expr):
        simt.TeamBarrier(thread.barrier.value, thread.warps * thread.target.lanes)
    else:
        simt.Barrier(thread.barrier, thread.warps * thread.target.lanes)


@rule(tile.Fence)
def _fence(op: tile.Fence, thread: Thread) -> None:
    simt.ProxyFence()


@rule(tile.Mbarriers)
def _mbarriers(op: tile.Mbarriers, thread: Thread) -> Expr:
    with when(thread.number == 0):
        for slot in range(op.depth):
            simt.MbarrierInit(thread.shared(op.offset + slot * MBARRIER_BYTES).value, op.arrivals)
        if op == [each for each in op.operation.block.operations if isinstance(each, tile.Mbarriers)][-1]:
            simt.MbarrierInitFence()
    return thread.shared(op.offset)


@rule(tile.Arrive)
def _arrive(op: tile.Arrive, thread: Thread) -> None:
    with in_one_lane():
        simt.MbarrierArrive(mbarrier_address(op.mbarriers, op.count, thread).value)


@rule(tile.Await)
def _await(op: tile.Await, thread: Thread) -> None:
    parity = (lap_and_slot(op.count, producer(op.mbarriers).depth, thread)[0] & 1) ^ int(op.previous)
    with in_leader(thread) if op.leader else nullcontext():
        simt.MbarrierWait(mbarrier_address(op.mbarriers, op.count, thread).value, parity.value)
