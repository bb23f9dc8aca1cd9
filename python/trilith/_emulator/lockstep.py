"""The state of running workgroups, and the lockstep groups that run in them."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trilith._emulator.barriers import Barriers, Mbarriers
from trilith._emulator.buffers import Buffer
from trilith._emulator.clocks import Clocks
from trilith._emulator.footprints import Geometry
from trilith._emulator.handovers import Handovers, Record
from trilith._emulator.hazards import HazardError, Site
from trilith._emulator.program import Node, Program
from trilith._emulator.queues import CopyQueue, ProductQueue
from trilith._emulator.shared import SharedMemory
from trilith._emulator.statistics import Statistics
from trilith._emulator.tensor_maps import TensorMap
from trilith._emulator.thread_sets import ThreadSet
from trilith._emulator.values import Array, spread, take

_REGISTER_FILE, _MOST_REGISTERS = 65536, 256
_MOST_MBARRIERS = 256


class Batch:
    """Consecutive workgroups that run as one, from `first` on, in a grid of `count`."""

    def __init__(
        self,
        program: Program,
        geometry: Geometry,
        first: int,
        count: int,
        arguments: Sequence[Any],
        lockstep: bool,
        record: Record | None,
    ) -> None:
        self.geometry, self.first, self.count, self.lockstep = geometry, first, count, lockstep
        threads = geometry.workgroups * geometry.threads
        self.arguments = [
            Buffer(argument, f"argument {number}") if isinstance(argument, np.ndarray) else argument
            for number, argument in enumerate(arguments)
        ]
        self.clocks = Clocks(threads, program.target.lanes, _MOST_MBARRIERS, geometry.workgroups)
        self.handovers = None if record is None else Handovers(record, first, self.clocks)
        has_tma = any(isinstance(argument, TensorMap) for argument in arguments)
        self.shared = SharedMemory(geometry, self.clocks, has_tma)
        self.barriers, self.mbarriers = Barriers(self.clocks), Mbarriers(self.clocks)
        self.copies, self.products = CopyQueue(self.shared, threads), ProductQueue(self.clocks)
        fair_share = _REGISTER_FILE // (program.threads * program.resident) // 8 * 8
        self.register_counts = np.full(program.threads, min(fair_share, _MOST_REGISTERS))
        self.register_budget = int(self.register_counts.sum())
        self.statistics = Statistics()
        self.executions: Counter[Any] = Counter()  # how many warps have run each block of code

    def undo(self) -> None:
        for argument in self.arguments:
            if isinstance(argument, Buffer):
                argument.undo()
        if self.handovers:
            self.handovers.undo()

    def check_exit(self) -> None:
        """Another workgroup takes over the shared memory, so nothing may still be using it."""
        for site in (self.copies.unfinished(), self.products.unfinished(), self.mbarriers.unfinished()):
            if site is not None:
                raise HazardError("in-flight", "has not been waited for when the workgroup exits", site)


@dataclass(slots=True)
class LockstepGroup:
    """Threads that run in lockstep. A group has no inactive threads: where they part, it splits."""

    batch: Batch
    thread_set: ThreadSet
    registers: list[Any]

    def part(self, positions: Array, slots: Iterable[int]) -> "LockstepGroup":
        """Some of the threads, with their share of the given slots."""
        registers = self.registers.copy()
        for slot in slots:
            registers[slot] = take(registers[slot], positions)
        return LockstepGroup(self.batch, self.thread_set.part(positions), registers)

    def each(self, slot: int) -> Array:
        """A value, with an entry for each thread."""
        return spread(self.registers[slot], self.thread_set.size)

    def pointee(self, slot: int) -> Any:
        return self.batch.arguments[self.registers[slot][0]]

    def require_whole_warpgroups(self) -> None:
        self.thread_set.require_whole_warps()
        if self.batch.lockstep and not self.thread_set.whole_warpgroups:
            raise HazardError("divergence", f"needs whole warpgroups, and is reached by {self.thread_set}")


class Wait(NamedTuple):
    site: Site
    thread_set: ThreadSet
    reason: str


# A step runs one op. One that may have to wait is a generator, which yields who is waiting until it can go on.
Waiting: TypeAlias = Generator[list[Wait], None, None]
Step: TypeAlias = Callable[[LockstepGroup], Waiting | None]
Rule: TypeAlias = Callable[[Node], Step]


class Rules(dict[str, Rule]):
    """For each op, the function that turns it into a step."""

    def runs(self, *names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register
