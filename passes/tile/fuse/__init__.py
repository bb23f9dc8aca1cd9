"""Fusion of kernels. docs/fusion.md has the rules.

`rowwise` recognises a kernel that can run on boxes other than its own, and `sites` finds the boxes of its neighbour.
`pairs` proves that joining them is legal, with `indices` and `sizes`. `instances` then copies the body.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from trilith.dialect import tile
from trilith.dialect.definition import Symbol, Value
from trilith.dialect.function import functions_of
from trilith.dialect.mlir import ir
from trilith.dialect.plan import Turn, allocation_of
from trilith.dialect.structure import ops_of, outer_ops_of, producer, unused_symbol
from trilith.passes.base import Pass
from trilith.passes.dataflow import restore_order
from trilith.passes.rewriting import terminator
from trilith.passes.tile.fuse.hoisting import hoist_loads
from trilith.passes.tile.fuse.launches import Launched
from trilith.passes.tile.fuse.pairs import Between, find_pair
from trilith.passes.tile.fuse.rowwise import may_be_rowwise
from trilith.passes.tile.fuse.sizes import Sizes


@dataclass(frozen=True)
class Fuse(Pass):
    """Runs each elementwise or row-wise kernel inside the kernel beside it, on the boxes that that one loads or stores.

    Two kernels stay apart unless the pass proves that every result and every update in place is as it was.
    """

    name = "tile-fuse"

    def run(self, module: ir.Operation) -> None:
        for function in functions_of(module):
            for block in function.regions[0].blocks:
                if sum(isinstance(op, tile.Launch) for op in block.operations) > 1:
                    _Plan(module, block).fuse()


@dataclass(eq=False)
class _Step:
    """A launch, which may do the work of several."""

    launch: tile.Launch
    launched: Launched
    names: list[str]  # of the kernels in it, in their order

    @property
    def may_be_anchor(self) -> bool:
        """All its warps must run the same code."""
        kernel = self.launched.kernel
        return not (kernel.producer_registers or self._repeats) and tile.teams_of(kernel) == [kernel]

    @cached_property
    def may_be_guest(self) -> bool:
        return not self._repeats and may_be_rowwise(self.launched.kernel)

    @property
    def _repeats(self) -> bool:
        return any(isinstance(producer(each), Turn) for each in self.launch.arguments)


class _Plan:
    def __init__(self, module: ir.Operation, block: ir.Block) -> None:
        self._module, self._block, sizes = module, block, Sizes(block)
        self._kernels = {kernel.sym_name: kernel for kernel in outer_ops_of(module, tile.Kernel)}
        self._steps = [
            _Step(op, Launched(self._kernels[op.kernel], op.blocks, list(op.arguments), sizes), [op.kernel])
            for op in block.operations
            if isinstance(op, tile.Launch)
        ]

    def fuse(self) -> None:
        """The kernels that cannot be guests choose first, so that a chain of guests ends up inside one of those."""
        names = {step.launch.kernel for step in self._steps}
        for step in sorted(self._steps, key=lambda step: step.may_be_guest):
            anchor = step if step in self._steps and step.may_be_anchor else None
            while anchor:
                anchor = next(filter(None, (self._join(anchor, guest) for guest in self._steps)), None)
        if fused := [step for step in self._steps if len(step.names) > 1]:
            for name in names - {op.kernel for op in outer_ops_of(self._module, tile.Launch)}:
                self._kernels[name].operation.erase()
            self._finish(fused)

    def _join(self, anchor: _Step, guest: _Step) -> _Step | None:
        """Gives the step that takes their place."""
        if guest is anchor or not guest.may_be_guest or len(shared := guest.launched.conflicts(anchor.launched)) != 1:
            return None
        [memory], (first, second) = shared, sorted((anchor, guest), key=self._steps.index)
        flows = memory not in second.launched.writes and all(x.launched.moves_tiles(memory) for x in (first, second))
        if not flows or (place := self._meeting_place(first, second)) is None:
            return None
        host, copy = anchor.launched.copied(), guest.launched.copied().tidied()
        pair, fused = find_pair(host, copy, self._between(memory, first, second)), None
        if pair is None or any(map(self._overlaps, (first, second))):
            host.kernel.operation.erase()
        else:
            with ir.InsertionPoint(place.launch), anchor.launch.location:
                host = pair.join()
                fused = _Step(tile.Launch(host.blocks, host.passed, ""), host, first.names + second.names)
            self._steps.insert(self._steps.index(place), fused)
            self._remove(first, second)
        copy.kernel.operation.erase()
        return fused

    def _meeting_place(self, first: _Step, second: _Step) -> _Step | None:
        """The one that stays where it is, while the other moves past the launches in between."""
        between = self._steps[self._steps.index(first) + 1 : self._steps.index(second)]
        for moved, staying in ((first, second), (second, first)):
            if not any(moved.launched.conflicts(step.launched) for step in between):
                return staying
        return None

    def _between(self, memory: Value, *pair: _Step) -> Between:
        others = [step.launched for step in self._steps if step not in pair]
        is_fresh = producer(memory) is not None and not any(memory in each.writes for each in others)
        is_returned = memory in map(allocation_of, terminator(self._block).operands)
        return Between(memory, is_returned or not is_fresh or any(memory in each.reads for each in others), is_fresh)

    def _overlaps(self, step: _Step) -> bool:
        """A kernel that starts early relies on what the launch before it touches."""
        near = self._steps[self._steps.index(step) :][:2]
        return any(ops_of(each.launched.kernel, tile.AwaitPrevious) for each in near)

    def _remove(self, *steps: _Step) -> None:
        for step in steps:
            self._steps.remove(step)
            step.launch.operation.erase()
            if len(step.names) > 1:
                step.launched.kernel.operation.erase()
        restore_order(self._block)

    def _finish(self, steps: list[_Step]) -> None:
        """Names the fused kernels. Equal ones become one, so that equal layers compile once."""
        names: dict[str, str] = {}  # by a kernel's text
        for step in steps:
            hoist_loads(step.launched)
            step.launched.kernel.sym_name = ""
        for step in steps:
            kernel = step.launched.kernel
            if (text := kernel.get_asm(use_local_scope=True, assume_verified=True)) in names:
                kernel.operation.erase()
            else:
                stems = dict.fromkeys(re.sub(r"_\d+$", "", name) for name in step.names)
                kernel.sym_name = names[text] = unused_symbol(self._module, "__".join(stems))
            step.launch.kernel = Symbol(names[text])
