"""Barriers, fences and mbarriers."""

import numpy as np

from trilith._emulator.barriers import MBARRIER_BYTES
from trilith._emulator.clocks import FENCED_PLANE
from trilith._emulator.footprints import check_range, footprint
from trilith._emulator.program import Node
from trilith._emulator.strands import Rules, Step, Strand, Wait, Waiting
from trilith._emulator.teams import Team
from trilith._emulator.values import Array, agreed

RULES = Rules()


def _by_value(team: Team, value: Array) -> list[tuple[int, Team]]:
    """Each distinct value, with the threads that hold it."""
    if (only := agreed(value)) is not None:
        return [(only, team)]
    return [(int(each), team.part(value == each)) for each in np.unique(value)]


def _placed(strand: Strand, address: int) -> Array:
    """An mbarrier's address within the whole batch."""
    geometry, addresses = strand.batch.geometry, strand.registers[address]
    check_range(addresses, MBARRIER_BYTES, geometry.size, "shared memory")
    placed: Array = addresses + geometry.bases(strand.team)
    return placed


@RULES.runs("simt.barrier")
def _barrier(node: Node) -> Step:
    number, expected = node.attributes["id"], node.attributes["threads"]

    def step(strand: Strand) -> Waiting:
        strand.team.require_whole_warps()
        for workgroup, team in _by_value(strand.team, strand.team.threads // strand.batch.geometry.threads):
            meeting = strand.batch.barriers.arrive(team, (workgroup, number), expected, node.site)
            while not meeting.over:
                yield [Wait(node.site, team, f"barrier {number}, which {meeting.arrived} of {expected} have reached")]

    return step


@RULES.runs("simt.warp_barrier")
def _warp_barrier(node: Node) -> Step:
    def step(strand: Strand) -> None:
        strand.team.require_whole_warps()
        strand.batch.clocks.meet(strand.team)

    return step


@RULES.runs("simt.proxy_fence")
def _proxy_fence(node: Node) -> Step:
    def step(strand: Strand) -> None:
        clocks = strand.batch.clocks
        clocks.own[FENCED_PLANE, strand.team.threads] = clocks.now

    return step


@RULES.runs("simt.mbarrier_init")
def _mbarrier_init(node: Node) -> Step:
    (address,), count = node.operands, node.attributes["count"]

    def step(strand: Strand) -> None:
        batch, team, addresses = strand.batch, strand.team, strand.each(address)
        batch.shared.reserve(footprint(batch.geometry, team, addresses, MBARRIER_BYTES, writes=True), node.site)
        for thread, own in zip(team.threads.tolist(), _placed(strand, address).tolist(), strict=True):
            batch.mbarriers.create(own, count, thread)

    return step


@RULES.runs("simt.mbarrier_init_fence")
def _mbarrier_init_fence(node: Node) -> Step:
    return lambda strand: strand.batch.mbarriers.fence(strand.team, node.site)


@RULES.runs("simt.mbarrier_arrive", "simt.mbarrier_expect")
def _mbarrier_arrive(node: Node) -> Step:
    (address,), expected_bytes = node.operands, node.attributes.get("bytes", 0)

    def step(strand: Strand) -> None:
        for own, team in _by_value(strand.team, _placed(strand, address)):
            strand.batch.mbarriers[own].arrive(team, expected_bytes, node.site)

    return step


@RULES.runs("simt.mbarrier_wait")
def _mbarrier_wait(node: Node) -> Step:
    address, parity = node.operands

    def step(strand: Strand) -> Waiting:
        for both, team in _by_value(strand.team, _placed(strand, address) * 2 + (strand.registers[parity] & 1)):
            own, wanted = divmod(both, 2)
            mbarrier = strand.batch.mbarriers[own]
            while not mbarrier.try_wait(team, wanted, node.site):
                due = f"{mbarrier.arrivals_due} arrivals and {mbarrier.bytes_due} bytes"
                yield [Wait(node.site, team, f"phase {mbarrier.phase} of the mbarrier at {own}, which lacks {due}")]

    return step


@RULES.runs("simt.grid_wait", "simt.launch_dependents")
def _order_grids(node: Node) -> Step:
    """Here a grid starts only when the one before it has ended."""
    return lambda strand: None


@RULES.runs("simt.set_registers")
def _set_registers(node: Node) -> Step:
    """An increase waits until other warpgroups have given up enough."""
    count = node.attributes["count"]

    def step(strand: Strand) -> Waiting:
        strand.require_whole_groups()
        batch, team = strand.batch, strand.team
        counts = batch.register_counts
        while (lacking := counts.sum() + (count - counts[team.threads]).sum() - batch.register_budget) > 0:
            yield [Wait(node.site, team, f"{lacking} more registers than the workgroup has free")]
        counts[team.threads] = count
        batch.clocks.tick(node.site)

    return step
