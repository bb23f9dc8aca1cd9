"""Asynchronous copies. Their data moves at once, but nothing may touch it until the wait."""

import numpy as np

from trilith._emulator.barriers import MBARRIER_BYTES
from trilith._emulator.footprints import CHUNK, SHARED_START, check_range, swizzled
from trilith._emulator.lockstep import LockstepGroup, Rules, Step
from trilith._emulator.ops.memory import fetch, in_resource, touch
from trilith._emulator.program import Node
from trilith._emulator.values import Array

RULES = Rules()

_TMA_ALIGNMENT = 128


@RULES.runs("simt.async_copy")
def _async_copy(node: Node) -> Step:
    address, buffer, offset, mask = node.operands

    def step(group: LockstepGroup) -> None:
        data = fetch(group, node, buffer, group.each(offset), CHUNK, group.each(mask))
        target = touch(group, group.thread_set, group.registers[address], CHUNK, writes=True)
        group.batch.copies.start(target, data, node.site)

    return step


@RULES.runs("simt.async_commit")
def _async_commit(node: Node) -> Step:
    return lambda group: group.batch.copies.commit(group.thread_set)


@RULES.runs("simt.async_wait", "simt.load_wait")
def _wait(node: Node) -> Step:
    pending = node.attributes["pending"]
    return lambda group: group.batch.copies.wait(group.thread_set, pending)


@RULES.runs("simt.load_to_shared", "simt.sized_load_to_shared")
def _load_to_shared(node: Node) -> Step:
    (address, buffer, base, offset, *sizes), immediate = node.operands, node.attributes.get("immediate", 0)

    def step(group: LockstepGroup) -> None:
        offsets, wanted = in_resource(group, base, offset)
        for size in sizes:
            group.thread_set.require_uniform(group.registers[size], "size")
            wanted = wanted & (group.each(offset) < group.registers[size] - immediate)
        _load_directly(group, node, group.registers[address] + immediate, buffer, offsets + immediate, wanted)

    return step


@RULES.runs("simt.gather_to_shared")
def _gather_to_shared(node: Node) -> Step:
    address, buffer, offset, mask = node.operands

    def step(group: LockstepGroup) -> None:
        _load_directly(group, node, group.registers[address], buffer, group.each(offset), group.each(mask))

    return step


def _load_directly(group: LockstepGroup, node: Node, start: Array, buffer: int, offsets: Array, wanted: Array) -> None:
    thread_set = group.thread_set
    thread_set.require_uniform(start, "shared address")
    data = fetch(group, node, buffer, offsets, CHUNK, wanted)
    target = touch(group, thread_set, start + thread_set.threads % thread_set.lanes * CHUNK, CHUNK, writes=True)
    group.batch.copies.start(target, data, node.site)
    group.batch.copies.commit(thread_set.filled())  # The counter is the wave's, whichever lanes are active.


@RULES.runs("simt.tensor_copy")
def _tensor_copy(node: Node) -> Step:
    address, tensor_map, barrier, *coordinates = node.operands

    def step(group: LockstepGroup) -> None:
        batch, source = group.batch, group.pointee(tensor_map)
        shared, geometry = batch.shared, batch.geometry
        for position, base in enumerate(geometry.bases(group.thread_set).tolist()):
            start, signal, *origin = (int(group.each(slot)[position]) for slot in (address, barrier, *coordinates))
            data, loaded = source.read(origin)
            batch.statistics.bytes_loaded += loaded
            check_range(np.array([start]), data.size, geometry.size, "shared memory", _TMA_ALIGNMENT)
            chunks = swizzled(SHARED_START + start + CHUNK * np.arange(len(data)), source.swizzle)
            chunks += base - SHARED_START
            check_range(np.array([signal]), MBARRIER_BYTES, geometry.size, "shared memory")
            issuer, mbarrier = group.thread_set.part(slice(position, position + 1)), batch.mbarriers[base + signal]
            now, clock = batch.clocks.tick(node.site), batch.clocks.release(issuer)
            mbarrier.start_copy(issuer, clock)
            shared.write_by_tma(clock, geometry.granules(chunks, CHUNK), mbarrier.agent, now)
            shared.bytes.reshape(-1, CHUNK)[chunks // CHUNK] = data
            if batch.handovers:
                places = source.places(origin)[None]
                batch.handovers.access(source.buffer, places, issuer.threads, node.site, "reads", mbarrier.agent)
            mbarrier.finish_copy(data.size, now)

    return step
