"""The shared memory that one instruction touches. Loops and workgroups repeat the same ones, so they are cached."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trilith._emulator.banks import count_conflicts
from trilith._emulator.hazards import HazardError
from trilith._emulator.thread_sets import ThreadSet
from trilith._emulator.values import Array, some, spread

CHUNK = 16  # bytes: the widest access, and what a swizzle moves
SHARED_START = 1024  # the hardware's address of offset 0. It is not 0, so that a forgotten `shared_address` shows.


class Geometry(NamedTuple):
    """The threads and shared memories of a batch of workgroups, laid end to end."""

    workgroups: int
    size: int  # of one workgroup's shared memory
    granule: int  # the bytes of the kernel's narrowest shared store, which is as finely as accesses need be told apart
    threads: int  # in one workgroup

    @property
    def pitch(self) -> int:
        return -(-self.size // SHARED_START) * SHARED_START

    def bases(self, thread_set: ThreadSet) -> Array:
        """Where each thread's shared memory starts."""
        bases: Array = thread_set.threads // self.threads * self.pitch
        return bases

    def granules(self, addresses: Array, size: int) -> Array:
        granules: Array = (addresses // self.granule)[:, None] + np.arange(max(1, size // self.granule))
        return granules.ravel()


class Footprint(NamedTuple):
    thread_set: ThreadSet
    size: int  # of each thread's access
    rows: Array  # each thread's address, in units of `size`
    collective: bool
    conflicts: int
    repeats: bool  # whether two threads touch the same granule
    # The rest have an entry for each granule of each thread.
    granules: Array
    cells: Array  # its index in a table of granules by warps
    threads: Array
    warps: Array
    agents: Array  # the thread, or its warp if the instruction is collective
    sharers: Array  # the agent, or its warp if several of its lanes touch the granule


def check_range(offsets: Array, size: int, limit: int, what: str, alignment: int = 0) -> None:
    """That accesses of `size` bytes lie in `what`, and are aligned to their size unless told otherwise."""
    if some(outside := (offsets < 0) | (offsets > limit - size)):
        found = offsets[outside][0]
        raise HazardError("out-of-bounds", f"touches {size} bytes at offset {found} of {what}, which has {limit}")
    alignment = alignment or size
    if some(stray := offsets & alignment - 1):
        found = offsets[stray != 0][0]
        raise HazardError("misaligned", f"needs a multiple of {alignment}, found offset {found} of {what}")


def footprint(
    geometry: Geometry, thread_set: ThreadSet, addresses: Array, size: int, *, writes: bool, collective: bool = False
) -> Footprint:
    """In a collective instruction the data at a lane's address belongs to other lanes, so the agent is the warp."""
    return _footprint(geometry, thread_set, addresses.astype(np.int32, copy=False).tobytes(), size, writes, collective)


@lru_cache(maxsize=2048)
def _footprint(
    geometry: Geometry, thread_set: ThreadSet, packed: bytes, size: int, writes: bool, collective: bool
) -> Footprint:
    addresses = np.frombuffer(packed, np.int32)
    check_range(addresses, size, geometry.size, "shared memory")
    start = int(addresses.min()) // CHUNK * CHUNK
    lowest = _lowest_footprint(geometry, thread_set, (addresses - start).tobytes(), size, writes, collective)
    granules, warps = start // geometry.granule, geometry.workgroups * geometry.threads // thread_set.lanes
    return lowest._replace(
        rows=lowest.rows + start // size, granules=lowest.granules + granules, cells=lowest.cells + granules * warps
    )


@lru_cache(maxsize=1024)
def _lowest_footprint(
    geometry: Geometry, thread_set: ThreadSet, packed: bytes, size: int, writes: bool, collective: bool
) -> Footprint:
    """An access that is moved by whole chunks keeps its pattern, and with it its bank conflicts."""
    addresses = spread(np.frombuffer(packed, np.int32), thread_set.size) + geometry.bases(thread_set)
    granules, threads = geometry.granules(addresses, size), geometry.workgroups * geometry.threads
    each = len(granules) // thread_set.size
    firsts, warp_agents = granules[::each], threads + thread_set.warp_of
    agents, repeats = warp_agents if collective else thread_set.threads, some(_repeated(firsts))
    sharers = np.where(_repeated(firsts << 8 | thread_set.warp_of), warp_agents, agents) if repeats else agents
    return Footprint(
        thread_set,
        size,
        addresses // size,
        collective,
        count_conflicts(thread_set.threads, addresses, size, thread_set.lanes, writes),
        repeats,
        granules,
        granules * (threads // thread_set.lanes) + thread_set.warp_of.repeat(each),
        *(column.repeat(each) for column in (thread_set.threads, thread_set.warp_of)),
        *(column.astype(np.int16).repeat(each) for column in (agents, sharers)),
    )


def _repeated(numbers: Array) -> Array:
    """Whether each number occurs more than once."""
    ordered = np.sort(numbers)
    repeated: Array = ordered.searchsorted(numbers, "right") - ordered.searchsorted(numbers) > 1
    return repeated


def swizzled(addresses: Array, span: int) -> Array:
    """Each address with its 16-byte chunk moved within `span` bytes, by the low bits of its 128-byte row."""
    moved: Array = addresses ^ (addresses >> 7 & max(span // CHUNK - 1, 0)) << 4
    return moved
