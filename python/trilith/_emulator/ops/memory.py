"""Ordinary loads and stores, and atomic additions."""

import numpy as np

from trilith._emulator.footprints import Footprint, footprint
from trilith._emulator.lockstep import LockstepGroup, Rules, Step
from trilith._emulator.program import Node
from trilith._emulator.thread_sets import ThreadSet
from trilith._emulator.values import Array, from_bytes, some, to_bytes

RULES = Rules()


def touch(
    group: LockstepGroup, thread_set: ThreadSet, addresses: Array, size: int, *, writes: bool, collective: bool = False
) -> Footprint:
    """The footprint of a shared access, whose bank conflicts are counted."""
    batch = group.batch
    touched = footprint(batch.geometry, thread_set, addresses, size, writes=writes, collective=collective)
    batch.statistics.bank_conflicts += touched.conflicts
    return touched


def record(group: LockstepGroup, node: Node, verb: str, buffer: int, offsets: Array, size: int, mask: Array) -> None:
    """A global access, in a kernel with flags."""
    if handovers := group.batch.handovers:
        places, threads = offsets[mask, None] + np.arange(size), group.thread_set.threads[mask]
        handovers.access(group.pointee(buffer).data, places, threads, node.site, verb)


def fetch(group: LockstepGroup, node: Node, buffer: int, offsets: Array, size: int, mask: Array) -> Array:
    """A row of global bytes for each thread."""
    group.batch.statistics.bytes_loaded += size * int(np.count_nonzero(mask))
    rows: Array = group.pointee(buffer).load(offsets, size, mask)
    record(group, node, "reads", buffer, offsets, size, mask)
    return rows


def _put(group: LockstepGroup, node: Node, value: int, buffer: int, offsets: Array, active: Array) -> None:
    if some(active):
        data = to_bytes(group.registers[value], group.thread_set.size)[active]
        group.pointee(buffer).store(offsets[active], data)
        record(group, node, "writes", buffer, offsets, data.shape[1], active)
        group.batch.statistics.bytes_stored += data.size


def in_resource(group: LockstepGroup, base: int, offset: int) -> tuple[Array, Array]:
    """Where in its buffer each thread's access through a resource falls, and whether it is in range."""
    group.thread_set.require_uniform(group.registers[base], "base")
    offsets = group.each(offset)
    return group.registers[base] + offsets, offsets >= 0


@RULES.runs("simt.load")
def _load(node: Node) -> Step:
    (buffer, offset, mask), (result,), (type_,) = node.operands, node.results, node.result_types
    size = type_.bytes

    def step(group: LockstepGroup) -> None:
        rows = fetch(group, node, buffer, group.each(offset), size, group.each(mask))
        group.registers[result] = from_bytes(rows, type_)

    return step


@RULES.runs("simt.store")
def _store(node: Node) -> Step:
    value, buffer, offset, mask = node.operands
    return lambda group: _put(group, node, value, buffer, group.each(offset), group.each(mask))


@RULES.runs("simt.buffer_load")
def _buffer_load(node: Node) -> Step:
    (buffer, base, offset), (result,), (type_,) = node.operands, node.results, node.result_types
    size = type_.bytes

    def step(group: LockstepGroup) -> None:
        offsets, in_range = in_resource(group, base, offset)
        group.registers[result] = from_bytes(fetch(group, node, buffer, offsets, size, in_range), type_)

    return step


@RULES.runs("simt.buffer_store")
def _buffer_store(node: Node) -> Step:
    value, buffer, base, offset = node.operands
    return lambda group: _put(group, node, value, buffer, *in_resource(group, base, offset))


@RULES.runs("simt.atomic_add")
def _atomic_add(node: Node) -> Step:
    (value, buffer, offset, mask), (result,) = node.operands, node.results

    def step(group: LockstepGroup) -> None:
        active, before = group.each(mask), np.zeros((1, group.thread_set.size), np.int32)
        if some(active):
            # Hardware promises no order among lanes. The last goes first, to fail a kernel that counts on their order.
            turns = np.flatnonzero(active)[::-1]
            before[0, turns] = group.pointee(buffer).add(group.each(offset)[turns], group.each(value)[0, turns])
            group.batch.statistics.bytes_loaded += 4 * len(turns)
            group.batch.statistics.bytes_stored += 4 * len(turns)
        group.registers[result] = before

    return step


@RULES.runs("simt.shared_load")
def _shared_load(node: Node) -> Step:
    (address,), (result,), (type_,) = node.operands, node.results, node.result_types
    size = type_.bytes

    def step(group: LockstepGroup) -> None:
        source = touch(group, group.thread_set, group.registers[address], size, writes=False)
        group.registers[result] = from_bytes(group.batch.shared.load(source, node.site), type_)

    return step


@RULES.runs("simt.shared_store")
def _shared_store(node: Node) -> Step:
    (value, address, mask), size = node.operands, node.operand_types[0].bytes

    def step(group: LockstepGroup) -> None:
        thread_set, active = group.thread_set, group.each(mask)
        if some(active):
            target = touch(group, thread_set.part(active), group.each(address)[active], size, writes=True)
            group.batch.shared.store(target, to_bytes(group.registers[value], thread_set.size)[active], node.site)

    return step
