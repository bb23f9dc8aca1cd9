"""A thread's place in the grid, and its exchanges with other lanes."""

from collections.abc import Callable

import numpy as np

from trilith._emulator.lockstep import LockstepGroup, Rules, Step
from trilith._emulator.program import Node
from trilith._emulator.values import Array, compact

RULES = Rules()

_MOST_THREADS = 1024
_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_PLACES: dict[str, Callable[[LockstepGroup], Array | list[int]]] = {
    "simt.thread_id": lambda group: group.thread_set.threads % group.batch.geometry.threads,
    "simt.block_id": lambda group: group.batch.first + group.thread_set.threads // group.batch.geometry.threads,
    "simt.block_count": lambda group: [group.batch.count],
}


@RULES.runs(*_PLACES)
def _place(node: Node) -> Step:
    (result,), place = node.results, _PLACES[node.name]

    def step(group: LockstepGroup) -> None:
        group.registers[result] = compact(np.array(place(group), np.int32))

    return step


@RULES.runs("simt.uniform")
def _uniform(node: Node) -> Step:
    (source,), (result,) = node.operands, node.results

    def step(group: LockstepGroup) -> None:
        value = group.registers[source]
        group.thread_set.require_whole_warps()
        group.thread_set.require_uniform(value, "value")
        group.registers[result] = compact(value)

    return step


@RULES.runs("simt.schedule_barrier", "simt.set_priority")
def _hint(node: Node) -> Step:
    return lambda group: None


@RULES.runs("simt.elect")
def _elect(node: Node) -> Step:
    (result,) = node.results

    def step(group: LockstepGroup) -> None:
        thread_set = group.thread_set
        thread_set.require_whole_warps()
        group.registers[result] = thread_set.threads % thread_set.lanes == 0

    return step


@RULES.runs("simt.shuffle_xor")
def _shuffle_xor(node: Node) -> Step:
    (source,), (result,), mask = node.operands, node.results, node.attributes["mask"]
    partners = np.arange(_MOST_THREADS) ^ mask

    def step(group: LockstepGroup) -> None:
        thread_set = group.thread_set
        thread_set.require_whole_warps()
        group.registers[result] = group.each(source).take(partners[: thread_set.size], axis=-1)

    return step


@RULES.runs("simt.vote")
def _vote(node: Node) -> Step:
    (source,), (result,) = node.operands, node.results

    def step(group: LockstepGroup) -> None:
        group.thread_set.require_whole_warps()
        lanes = group.thread_set.lanes
        group.registers[result] = compact(group.each(source).reshape(-1, lanes).any(axis=-1).repeat(lanes))

    return step


@RULES.runs("simt.warp_reduce")
def _warp_reduce(node: Node) -> Step:
    (source,), (result,), combine = node.operands, node.results, _COMBINERS[node.attributes["kind"]]

    def step(group: LockstepGroup) -> None:
        thread_set, value = group.thread_set, group.each(source)
        thread_set.require_whole_warps()
        by_warp = value.reshape(*value.shape[:-1], -1, thread_set.lanes)
        group.registers[result] = combine.reduce(by_warp, axis=-1, dtype=np.int32).repeat(thread_set.lanes, axis=-1)

    return step
