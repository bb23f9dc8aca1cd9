"""Running blocks of steps, and the loops and branches around them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trilith._emulator.hazards import HazardError, Site
from trilith._emulator.lockstep import LockstepGroup, Step, Waiting
from trilith._emulator.program import Node, Region
from trilith._emulator.values import agreed, merge, take


@dataclass(eq=False)
class Block:
    region: Region
    captured: list[int]
    steps: list[tuple[Step, Site]]
    instructions: Counter[str]  # that one warp issues, nested blocks aside
    exit: Site | None  # set if a thread that finishes this block has nothing left to do

    def run(self, group: LockstepGroup) -> Waiting:
        group.batch.executions[self] += len(group.thread_set.warps)
        for step, site in self.steps:
            try:
                if (waiting := step(group)) is not None:
                    yield from waiting
            except HazardError as error:
                error.site = error.site or site
                raise
        if self.exit is not None:
            group.batch.barriers.exit(group.thread_set, self.exit)

    def yielded(self, group: LockstepGroup) -> list[Any]:
        return [group.registers[slot] for slot in self.region.yielded]


def interleave(runs: Sequence[Waiting]) -> Waiting:
    """Runs each as far as it can go, in turn, until all have finished."""
    while True:
        blocked = [(run, waits) for run in runs if (waits := next(run, None))]
        if not blocked:
            return
        runs = [run for run, _ in blocked]
        yield [wait for _, waits in blocked for wait in waits]


def _assign(group: LockstepGroup, slots: Sequence[int], values: Sequence[Any]) -> None:
    for slot, value in zip(slots, values, strict=True):
        group.registers[slot] = value


def branch(node: Node, blocks: Sequence[Block]) -> Step:
    (condition,) = node.operands

    def step(group: LockstepGroup) -> Waiting:
        taken = group.registers[condition]
        if (all_taken := agreed(taken)) is not None:
            block = blocks[0 if all_taken else 1]
            yield from block.run(group)
            _assign(group, node.results, block.yielded(group))
            return
        sides = taken.nonzero()[0], (~taken).nonzero()[0]
        parts = [(block, group.part(side, block.captured)) for block, side in zip(blocks, sides, strict=True)]
        yield from interleave([block.run(part) for block, part in parts])
        results = zip(*(block.yielded(part) for block, part in parts), strict=True)
        _assign(group, node.results, [merge(pair, sides) for pair in results])

    return step


def loop(node: Node, blocks: Sequence[Block]) -> Step:
    (body,), dtype = blocks, node.operand_types[0].dtype

    def in_step(group: LockstepGroup, indices: range, carried: list[Any]) -> Waiting:
        for index in indices:
            _assign(group, body.region.arguments, [np.array([index], dtype), *carried])
            yield from body.run(group)
            carried = body.yielded(group)
        _assign(group, node.results, carried)

    def apart(group: LockstepGroup, carried: list[Any]) -> Waiting:
        index, stop, stride = (group.each(slot) for slot in node.operands[:3])
        while (going := index < stop).any():
            sides = active, finished = going.nonzero()[0], (~going).nonzero()[0]
            part = group.part(active, body.captured)
            _assign(part, body.region.arguments, [take(value, active) for value in (index, *carried)])
            yield from body.run(part)
            pairs = zip(body.yielded(part), carried, strict=True)
            carried = [merge([new, take(old, finished)], sides) for new, old in pairs]
            index = np.where(going, index + stride, index)
        _assign(group, node.results, carried)

    def step(group: LockstepGroup) -> Waiting:
        start, stop, stride, *carried = (group.registers[slot] for slot in node.operands)
        if stride.min() <= 0:
            raise HazardError("undefined", f"needs a positive step, found {stride.min()}")
        bounds = [bound for value in (start, stop, stride) if (bound := agreed(value)) is not None]
        return in_step(group, range(*bounds), carried) if len(bounds) == 3 else apart(group, carried)

    return step
