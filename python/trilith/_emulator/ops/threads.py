"""A thread's place in the grid, and its exchanges with other lanes."""

from collections.abc import Callable

import numpy as np

from trilith._emulator.program import Node
from trilith._emulator.strands import Rules, Step, Strand
from trilith._emulator.values import Array, compact

RULES = Rules()

_MOST_THREADS = 1024
_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_PLACES: dict[str, Callable[[Strand], Array | list[int]]] = {
    "simt.thread_id": lambda strand: strand.team.threads % strand.batch.geometry.threads,
    "simt.block_id": lambda strand: strand.batch.first + strand.team.threads // strand.batch.geometry.threads,
    "simt.block_count": lambda strand: [strand.batch.count],
}


@RULES.runs(*_PLACES)
def _place(node: Node) -> Step:
    (result,), place = node.results, _PLACES[node.name]

    def step(strand: Strand) -> None:
        strand.registers[result] = compact(np.array(place(strand), np.int32))

    return step


@RULES.runs("simt.uniform")
def _uniform(node: Node) -> Step:
    (source,), (result,) = node.operands, node.results

    def step(strand: Strand) -> None:
        value = strand.registers[source]
        strand.team.require_whole_warps()
        strand.team.require_uniform(value, "value")
        strand.registers[result] = compact(value)

    return step


@RULES.runs("simt.keep")
def _keep(node: Node) -> Step:
    return lambda strand: None


@RULES.runs("simt.elect")
def _elect(node: Node) -> Step:
    (result,) = node.results

    def step(strand: Strand) -> None:
        team = strand.team
        team.require_whole_warps()
        strand.registers[result] = team.threads % team.lanes == 0

    return step


@RULES.runs("simt.shuffle_xor")
def _shuffle_xor(node: Node) -> Step:
    (source,), (result,), mask = node.operands, node.results, node.attributes["mask"]
    partners = np.arange(_MOST_THREADS) ^ mask

    def step(strand: Strand) -> None:
        team = strand.team
        team.require_whole_warps()
        strand.registers[result] = strand.each(source).take(partners[: team.size], axis=-1)

    return step


@RULES.runs("simt.warp_reduce")
def _warp_reduce(node: Node) -> Step:
    (source,), (result,), combine = node.operands, node.results, _COMBINERS[node.attributes["kind"]]

    def step(strand: Strand) -> None:
        team, value = strand.team, strand.each(source)
        team.require_whole_warps()
        by_warp = value.reshape(*value.shape[:-1], -1, team.lanes)
        strand.registers[result] = combine.reduce(by_warp, axis=-1, dtype=np.int32).repeat(team.lanes, axis=-1)

    return step
