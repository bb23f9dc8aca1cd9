"""Barriers, fences and mbarriers."""

from functools import lru_cache

import numpy as np

from trilith._emulator.barriers import MBARRIER_BYTES
from trilith._emulator.clocks import FENCED_PLANE
from trilith._emulator.footprints import check_range, footprint
from trilith._emulator.hazards import HazardError
from trilith._emulator.lockstep import LockstepGroup, Rules, Step, Wait, Waiting
from trilith._emulator.program import Node
from trilith._emulator.thread_sets import ThreadSet
from trilith._emulator.values import Array, agreed

RULES = Rules()

_BARRIERS = 16


def _by_value(thread_set: ThreadSet, value: Array) -> list[tuple[int, ThreadSet]]:
    """Each distinct value, with the threads that hold it."""
    if (only := agreed(value)) is not None:
        return [(only, thread_set)]
    return [(int(each), thread_set.part(value == each)) for each in np.unique(value)]


@lru_cache(maxsize=1024)
def _by_workgroup(thread_set: ThreadSet, threads: int) -> list[tuple[int, ThreadSet]]:
    return _by_value(thread_set, thread_set.threads // threads)


def _placed(group: LockstepGroup, address: int) -> Array:
    """An mbarrier's address within the whole batch."""
    geometry, addresses = group.batch.geometry, group.registers[address]
    check_range(addresses, MBARRIER_BYTES, geometry.size, "shared memory")
    placed: Array = addresses + geometry.bases(group.thread_set)
    return placed


def _meet(group: LockstepGroup, thread_set: ThreadSet, workgroup: int, number: int, node: Node) -> Waiting:
    expected = node.attributes["threads"]
    thread_set.require_whole_warps()
    meeting = group.batch.barriers.arrive(thread_set, (workgroup, number), expected, node.site)
    while not meeting.over:
        yield [Wait(node.site, thread_set, f"barrier {number}, which {meeting.arrived} of {expected} have reached")]


@RULES.runs("simt.barrier")
def _barrier(node: Node) -> Step:
    def step(group: LockstepGroup) -> Waiting:
        for workgroup, thread_set in _by_workgroup(group.thread_set, group.batch.geometry.threads):
            yield from _meet(group, thread_set, workgroup, node.attributes["id"], node)

    return step


@RULES.runs("simt.team_barrier")
def _team_barrier(node: Node) -> Step:
    def step(group: LockstepGroup) -> Waiting:
        numbers, workgroups = group.each(node.operands[0]), group.thread_set.threads // group.batch.geometry.threads
        if (stray := (numbers < 1) | (numbers >= _BARRIERS)).any():
            raise HazardError("barrier", f"needs an id from 1 to {_BARRIERS - 1}, found {numbers[stray][0]}")
        for both, thread_set in _by_value(group.thread_set, workgroups * _BARRIERS + numbers):
            yield from _meet(group, thread_set, *divmod(both, _BARRIERS), node)

    return step


@RULES.runs("simt.warp_barrier")
def _warp_barrier(node: Node) -> Step:
    def step(group: LockstepGroup) -> None:
        group.thread_set.require_whole_warps()
        group.batch.clocks.meet(group.thread_set)

    return step


@RULES.runs("simt.proxy_fence")
def _proxy_fence(node: Node) -> Step:
    def step(group: LockstepGroup) -> None:
        clocks = group.batch.clocks
        clocks.own[FENCED_PLANE, group.thread_set.threads] = clocks.now

    return step


@RULES.runs("simt.mbarrier_init")
def _mbarrier_init(node: Node) -> Step:
    (address,), count = node.operands, node.attributes["count"]

    def step(group: LockstepGroup) -> None:
        batch, thread_set, addresses = group.batch, group.thread_set, group.each(address)
        batch.shared.reserve(footprint(batch.geometry, thread_set, addresses, MBARRIER_BYTES, writes=True), node.site)
        for thread, own in zip(thread_set.threads.tolist(), _placed(group, address).tolist(), strict=True):
            batch.mbarriers.create(own, count, thread)

    return step


@RULES.runs("simt.mbarrier_init_fence")
def _mbarrier_init_fence(node: Node) -> Step:
    return lambda group: group.batch.mbarriers.fence(group.thread_set, node.site)


@RULES.runs("simt.mbarrier_arrive", "simt.mbarrier_expect")
def _mbarrier_arrive(node: Node) -> Step:
    (address,), expected_bytes = node.operands, node.attributes.get("bytes", 0)

    def step(group: LockstepGroup) -> None:
        for own, thread_set in _by_value(group.thread_set, _placed(group, address)):
            group.batch.mbarriers[own].arrive(thread_set, expected_bytes, node.site)

    return step


@RULES.runs("simt.mbarrier_wait")
def _mbarrier_wait(node: Node) -> Step:
    address, parity = node.operands

    def step(group: LockstepGroup) -> Waiting:
        for both, thread_set in _by_value(
            group.thread_set, _placed(group, address) * 2 + (group.registers[parity] & 1)
        ):
            own, wanted = divmod(both, 2)
            mbarrier = group.batch.mbarriers[own]
            while not mbarrier.try_wait(thread_set, wanted, node.site):
                due = f"{mbarrier.arrivals_due} arrivals and {mbarrier.bytes_due} bytes"
                yield [
                    Wait(node.site, thread_set, f"phase {mbarrier.phase} of the mbarrier at {own}, which lacks {due}")
                ]

    return step


@RULES.runs("simt.grid_wait", "simt.launch_dependents")
def _order_grids(node: Node) -> Step:
    """Here a grid starts only when the one before it has ended."""
    return lambda group: None


@RULES.runs("simt.set_registers")
def _set_registers(node: Node) -> Step:
    """An increase waits until other warpgroups have given up enough."""
    count = node.attributes["count"]

    def step(group: LockstepGroup) -> Waiting:
        group.require_whole_warpgroups()
        batch, thread_set = group.batch, group.thread_set
        counts = batch.register_counts
        while (lacking := counts.sum() + (count - counts[thread_set.threads]).sum() - batch.register_budget) > 0:
            yield [Wait(node.site, thread_set, f"{lacking} more registers than the workgroup has free")]
        counts[thread_set.threads] = count
        batch.clocks.tick(node.site)

    return step
