"""Running blocks of steps, and the loops and branches around them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trilith._emulator.hazards import HazardError, Site
from trilith._emulator.program import Node, Region
from trilith._emulator.strands import Step, Strand, Waiting
from trilith._emulator.values import agreed, merge, take


@dataclass(eq=False)
class Block:
    region: Region
    captured: list[int]
    steps: list[tuple[Step, Site]]
    instructions: Counter[str]  # that one warp issues, nested blocks aside
    exit: Site | None  # set if a thread that finishes this block has nothing left to do

    def run(self, strand: Strand) -> Waiting:
        strand.batch.executions[self] += len(strand.team.warps)
        for step, site in self.steps:
            try:
                if (waiting := step(strand)) is not None:
                    yield from waiting
            except HazardError as error:
                error.site = error.site or site
                raise
        if self.exit is not None:
            strand.batch.barriers.exit(strand.team, self.exit)

    def yielded(self, strand: Strand) -> list[Any]:
        return [strand.registers[slot] for slot in self.region.yielded]


def interleave(runs: Sequence[Waiting]) -> Waiting:
    """Runs each as far as it can go, in turn, until all have finished."""
    while True:
        blocked = [(run, waits) for run in runs if (waits := next(run, None))]
        if not blocked:
            return
        runs = [run for run, _ in blocked]
        yield [wait for _, waits in blocked for wait in waits]


def _assign(strand: Strand, slots: Sequence[int], values: Sequence[Any]) -> None:
    for slot, value in zip(slots, values, strict=True):
        strand.registers[slot] = value


def branch(node: Node, blocks: Sequence[Block]) -> Step:
    (condition,) = node.operands

    def step(strand: Strand) -> Waiting:
        taken = strand.registers[condition]
        if (all_taken := agreed(taken)) is not None:
            block = blocks[0 if all_taken else 1]
            yield from block.run(strand)
            _assign(strand, node.results, block.yielded(strand))
            return
        sides = taken.nonzero()[0], (~taken).nonzero()[0]
        parts = [(block, strand.part(side, block.captured)) for block, side in zip(blocks, sides, strict=True)]
        yield from interleave([block.run(part) for block, part in parts])
        results = zip(*(block.yielded(part) for block, part in parts), strict=True)
        _assign(strand, node.results, [merge(pair, sides) for pair in results])

    return step


def loop(node: Node, blocks: Sequence[Block]) -> Step:
    (body,), dtype = blocks, node.operand_types[0].dtype

    def in_step(strand: Strand, indices: range, carried: list[Any]) -> Waiting:
        for index in indices:
            _assign(strand, body.region.arguments, [np.array([index], dtype), *carried])
            yield from body.run(strand)
            carried = body.yielded(strand)
        _assign(strand, node.results, carried)

    def apart(strand: Strand, carried: list[Any]) -> Waiting:
        index, stop, stride = (strand.each(slot) for slot in node.operands[:3])
        while (going := index < stop).any():
            sides = active, finished = going.nonzero()[0], (~going).nonzero()[0]
            part = strand.part(active, body.captured)
            _assign(part, body.region.arguments, [take(value, active) for value in (index, *carried)])
            yield from body.run(part)
            pairs = zip(body.yielded(part), carried, strict=True)
            carried = [merge([new, take(old, finished)], sides) for new, old in pairs]
            index = np.where(going, index + stride, index)
        _assign(strand, node.results, carried)

    def step(strand: Strand) -> Waiting:
        start, stop, stride, *carried = (strand.registers[slot] for slot in node.operands)
        if stride.min() <= 0:
            raise HazardError("undefined", f"needs a positive step, found {stride.min()}")
        bounds = [bound for value in (start, stop, stride) if (bound := agreed(value)) is not None]
        return in_step(strand, range(*bounds), carried) if len(bounds) == 3 else apart(strand, carried)

    return step
