"""Fusion of kernels. docs/fusion.md has the rules.

`rowwise` recognises a kernel that can run on boxes other than its own, and `sites` finds the boxes of its neighbour.
`pairs` proves that joining them is legal, with `indices` and `sizes`. `instances` then copies the body.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from trilith.dialect import tile
from trilith.dialect.definition import Value
from trilith.dialect.function import functions_of
from trilith.dialect.mlir import ir
from trilith.dialect.plan import allocation_of
from trilith.dialect.structure import outer_ops_of, producer, unused_symbol, walk
from trilith.passes.base import Pass
from trilith.passes.dataflow import restore_order
from trilith.passes.rewriting import terminator
from trilith.passes.tile.fuse.hoisting import hoist_loads
from trilith.passes.tile.fuse.launches import Launched
from trilith.passes.tile.fuse.pairs import Buffer, find_pair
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
    """A launch, which may have come to do the work of several."""

    launch: tile.Launch
    launched: Launched
    names: list[str]  # of the kernels in it, in their order


class _Plan:
    def __init__(self, module: ir.Operation, block: ir.Block) -> None:
        self._module, self._block, self._sizes = module, block, Sizes(block)
        kernels = {kernel.sym_name: kernel for kernel in outer_ops_of(module, tile.Kernel)}
        launches = [op for op in block.operations if isinstance(op, tile.Launch)]
        self._steps = [
            _Step(op, Launched(kernels[op.kernel], op.blocks, list(op.arguments), self._sizes), [op.kernel])
            for op in launches
        ]
        self._may_be_rowwise = cache(may_be_rowwise)

    def fuse(self) -> None:
        """The kernels that cannot be guests choose first, so that a chain of guests ends up inside one of those."""
        given = {step.launched.kernel for step in self._steps}
        if not any(map(self._may_be_rowwise, given)):
            return
        for anchor in sorted(self._steps, key=lambda step: self._may_be_rowwise(step.launched.kernel)):
            while anchor in self._steps and any(self._try(anchor, guest) for guest in self._guests(anchor)):
                pass
        if fused := [step for step in self._steps if len(step.names) > 1]:
            used = {op.kernel for op in outer_ops_of(self._module, tile.Launch)}
            for kernel in given:
                if kernel.sym_name not in used:
                    kernel.operation.erase()
            self._finish(fused)

    def _guests(self, anchor: _Step) -> Iterator[_Step]:
        for step in self._steps if not anchor.launched.kernel.producer_registers else ():
            is_linked = step is not anchor and len(step.launched.conflicts(anchor.launched)) == 1
            if is_linked and self._may_be_rowwise(step.launched.kernel):
                yield step

    def _try(self, anchor: _Step, guest: _Step) -> bool:
        first, second = sorted((anchor, guest), key=self._steps.index)
        [memory] = anchor.launched.conflicts(guest.launched)
        place = self._meeting_place(first, second)
        if memory not in first.launched.writes - second.launched.writes or place is None:
            return False
        copies = [self._copy(step.launched) for step in (anchor, guest)]
        pair = find_pair(copies[0], copies[1].tidied(), self._buffer(memory, first, second))
        if pair is not None and not any(map(self._overlaps, (first, second))):
            with ir.InsertionPoint(place.launch), anchor.launch.location:
                fused = pair.join()
                launch = tile.Launch(fused.blocks, fused.passed, "")
            self._replace(anchor, guest, place, _Step(launch, fused, first.names + second.names))
        for copy in copies:
            if copy.kernel != anchor.launched.kernel:
                copy.kernel.operation.erase()
        return guest not in self._steps

    def _meeting_place(self, first: _Step, second: _Step) -> _Step | None:
        """The one that stays where it is, while the other moves past the launches in between."""
        between = self._steps[self._steps.index(first) + 1 : self._steps.index(second)]
        for moved, staying in ((first, second), (second, first)):
            if not any(moved.launched.conflicts(step.launched) for step in between):
                return staying
        return None

    def _buffer(self, memory: Value, *pair: _Step) -> Buffer:
        others = [step.launched for step in self._steps if step not in pair]
        is_fresh = producer(memory) is not None and not any(memory in each.writes for each in others)
        is_returned = memory in map(allocation_of, terminator(self._block).operands)
        return Buffer(memory, is_returned or not is_fresh or any(memory in each.reads for each in others), is_fresh)

    def _overlaps(self, step: _Step) -> bool:
        """A kernel that starts early relies on what the launch before it touches."""
        near = self._steps[self._steps.index(step) :][:2]
        return any(isinstance(op, tile.AwaitPrevious) for each in near for op in walk(each.launched.kernel))

    def _copy(self, launched: Launched) -> Launched:
        """Other launches may share the kernel."""
        kernel: Any = launched.kernel.operation.clone(ir.InsertionPoint(launched.kernel)).opview
        return Launched(kernel, launched.blocks, launched.passed, self._sizes)

    def _replace(self, anchor: _Step, guest: _Step, place: _Step, fused: _Step) -> None:
        for step in (anchor, guest):
            step.launch.operation.erase()
            if len(step.names) > 1:
                step.launched.kernel.operation.erase()
        self._may_be_rowwise.cache_clear()
        self._steps = [
            anchor if step is place else step for step in self._steps if step is place or step not in (anchor, guest)
        ]
        anchor.launch, anchor.launched, anchor.names = fused.launch, fused.launched, fused.names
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
            step.launch.kernel = names[text]
