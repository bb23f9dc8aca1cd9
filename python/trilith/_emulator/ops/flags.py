"""Order among workgroups. They run one after another, so a wait for a later one's flag is a deadlock."""

import numpy as np

from trilith._emulator.lockstep import LockstepGroup, Rules, Step, Wait, Waiting
from trilith._emulator.ops.memory import record
from trilith._emulator.program import Node

RULES = Rules()

_LINE_BYTES, _FLAG_BYTES = 128, 4
_RAISED = np.array([[1]], np.int32).view(np.uint8)
_UNDEFINED = 0xFF  # a NaN in every float type


@RULES.runs("simt.flag_raise")
def _flag_raise(node: Node) -> Step:
    buffer, offset, mask = node.operands

    def step(group: LockstepGroup) -> None:
        batch, flags = group.batch, group.pointee(buffer)
        assert batch.handovers is not None
        for position in np.flatnonzero(group.each(mask)):
            place = group.each(offset)[position : position + 1]
            flags.store(place, _RAISED)
            batch.clocks.tick(node.site)
            clock = batch.clocks.release(group.thread_set.part(slice(position, position + 1)))
            batch.handovers.raise_flag(flags.data, int(place[0]), clock)

    return step


@RULES.runs("simt.flag_wait")
def _flag_wait(node: Node) -> Step:
    buffer, offset, mask = node.operands

    def step(group: LockstepGroup) -> Waiting:
        flags, offsets, active = group.pointee(buffer), group.each(offset), group.each(mask)
        assert group.batch.handovers is not None
        for place in np.unique(offsets[active]).tolist():
            thread_set = group.thread_set.part(active & (offsets == place))
            while not flags.load(np.array([place]), _FLAG_BYTES, np.array([True])).any():
                yield [
                    Wait(node.site, thread_set, f"the flag at offset {place}, which no earlier workgroup has raised")
                ]
            group.batch.handovers.see_flag(flags.data, place, thread_set.threads, node.site)

    return step


@RULES.runs("simt.global_proxy_fence")
def _global_proxy_fence(node: Node) -> Step:
    def step(group: LockstepGroup) -> None:
        if handovers := group.batch.handovers:
            handovers.fence(group.thread_set.threads, node.site)

    return step


@RULES.runs("simt.discard")
def _discard(node: Node) -> Step:
    buffer, offset, mask = node.operands

    def step(group: LockstepGroup) -> None:
        offsets, active = group.each(offset), group.each(mask)
        if active.any():
            group.pointee(buffer).store(offsets[active], np.full((active.sum(), _LINE_BYTES), _UNDEFINED, np.uint8))
            record(group, node, "discards", buffer, offsets, _LINE_BYTES, active)

    return step
