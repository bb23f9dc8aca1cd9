"""Barriers, fences and mbarriers."""

import numpy as np

from trilith._emulator.clocks import FENCED_PLANE
from trilith._emulator.footprints import footprint
from trilith._emulator.program import Node
from trilith._emulator.teams import Team
from trilith._emulator.values import Array, agreed
from trilith._emulator.workgroup import Rules, Step, Strand, Wait, Waiting

RULES = Rules()

_MBARRIER_BYTES = 8


def _by_value(team: Team, value: Array) -> list[tuple[int, Team]]:
    """Each distinct value, with the threads that hold it."""
    if (only := agreed(value)) is not None:
        return [(only, team)]
    return [(int(each), team.part(value == each)) for each in np.unique(value)]


@RULES.runs("simt.barrier")
def _barrier(node: Node) -> Step:
    number, expected = node.attributes["id"], node.attributes["threads"]

    def step(strand: Strand) -> Waiting:
        team = strand.team
        team.require_whole_warps()
        meeting = strand.group.barriers.arrive(team, number, expected, node.site)
        while not meeting.over:
            yield [Wait(node.site, team, f"barrier {number}, which {meeting.arrived} of {expected} have reached")]

    return step


@RULES.runs("simt.warp_barrier")
def _warp_barrier(node: Node) -> Step:
    def step(strand: Strand) -> None:
        strand.team.require_whole_warps()
        strand.group.clocks.meet(strand.team)

    return step


@RULES.runs("simt.proxy_fence")
def _proxy_fence(node: Node) -> Step:
    def step(strand: Strand) -> None:
        clocks = strand.group.clocks
        clocks.own[FENCED_PLANE, strand.team.threads] = clocks.now

    return step


@RULES.runs("simt.mbarrier_init")
def _mbarrier_init(node: Node) -> Step:
    (address,), count = node.operands, node.attributes["count"]

    def step(strand: Strand) -> None:
        group, team, addresses = strand.group, strand.team, strand.each(address)
        group.shared.reserve(footprint(group.shared.geometry, team, addresses, _MBARRIER_BYTES, writes=True), node.site)
        for thread, own in zip(team.threads.tolist(), addresses.tolist(), strict=True):
            group.mbarriers.create(own, count, thread)

    return step


@RULES.runs("simt.mbarrier_init_fence")
def _mbarrier_init_fence(node: Node) -> Step:
    return lambda strand: strand.group.mbarriers.fence(strand.team, node.site)


@RULES.runs("simt.mbarrier_arrive", "simt.mbarrier_expect")
def _mbarrier_arrive(node: Node) -> Step:
    (address,), expected_bytes = node.operands, node.attributes.get("bytes", 0)

    def step(strand: Strand) -> None:
        for own, team in _by_value(strand.team, strand.registers[address]):
            strand.group.mbarriers[own].arrive(team, expected_bytes, node.site)

    return step


@RULES.runs("simt.mbarrier_wait")
def _mbarrier_wait(node: Node) -> Step:
    address, parity = node.operands

    def step(strand: Strand) -> Waiting:
        registers = strand.registers
        for both, team in _by_value(strand.team, registers[address] * 2 + (registers[parity] & 1)):
            own, wanted = divmod(both, 2)
            mbarrier = strand.group.mbarriers[own]
            while not mbarrier.try_wait(team, wanted, node.site):
                due = f"{mbarrier.arrivals_due} arrivals and {mbarrier.bytes_due} bytes"
                yield [Wait(node.site, team, f"phase {mbarrier.phase} of the mbarrier at {own}, which lacks {due}")]

    return step


@RULES.runs("simt.set_registers")
def _set_registers(node: Node) -> Step:
    """An increase waits until other warpgroups have given up enough."""
    count = node.attributes["count"]

    def step(strand: Strand) -> Waiting:
        strand.require_whole_groups()
        group, team = strand.group, strand.team
        counts = group.register_counts
        while (lacking := counts.sum() + (count - counts[team.threads]).sum() - group.register_budget) > 0:
            yield [Wait(node.site, team, f"{lacking} more registers than the workgroup has free")]
        counts[team.threads] = count
        group.clocks.tick(node.site)

    return step
