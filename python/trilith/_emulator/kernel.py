"""Loading kernels and launching them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from trilith._emulator.compiling import compile_program
from trilith._emulator.control import interleave
from trilith._emulator.footprints import CHUNK, Geometry
from trilith._emulator.handovers import Record
from trilith._emulator.hazards import HazardError
from trilith._emulator.lockstep import Batch, LockstepGroup, Wait
from trilith._emulator.program import Program
from trilith._emulator.statistics import Statistics
from trilith._emulator.tensor_maps import TensorMap
from trilith._emulator.thread_sets import GROUP_WARPS, thread_set_of
from trilith._emulator.values import Array

Argument = Array | int | TensorMap

_BATCH_WARPS = 16  # The record of shared accesses grows with the square of this.


class _Launch(NamedTuple):
    blocks: int
    arguments: Sequence[Argument]
    registers: list[Array | None]  # as each thread starts
    statistics: Statistics
    record: Record | None  # if the kernel has flags


def load(simt_ir: str) -> dict[str, "Kernel"]:
    """The kernels of a module at the simt stage. Print it with its locations, for reports to name source lines."""
    from trilith._emulator.reading import read_programs  # MLIR is slow to import.

    return {program.name: Kernel(program) for program in read_programs(simt_ir)}


class Kernel:
    def __init__(self, program: Program) -> None:
        self._program, self._body = program, compile_program(program)
        nodes = list(program.body.walk())
        stores = [node.operand_types[0].bytes for node in nodes if node.name == "simt.shared_store"]
        self._granule = min(stores, default=CHUNK)
        has_warpgroups = any(node.name.startswith(("simt.warpgroup_", "simt.set_registers")) for node in nodes)
        self._has_flags = any(node.name.startswith(("simt.flag_", "simt.discard")) for node in nodes)
        self._written = {node.operands[-3] for node in nodes if node.name in ("simt.store", "simt.discard")}
        together = max(1, _BATCH_WARPS * program.target.lanes // program.threads)
        self._batch_size = 1 if has_warpgroups or self._has_flags else together

    def run(self, blocks: int, arguments: Sequence[Argument], statistics: Statistics) -> None:
        """Runs a grid of workgroups, changing buffers in place. The first hazard raises a HazardError."""
        registers, given = self._bind(arguments), zip(self._program.body.arguments, arguments, strict=True)
        written = [each for slot, each in given if slot in self._written and isinstance(each, np.ndarray)]
        launch = _Launch(blocks, arguments, registers, statistics, Record(written) if self._has_flags else None)
        with np.errstate(all="ignore"):
            for first in range(0, blocks, self._batch_size):
                indices = range(first, min(first + self._batch_size, blocks))
                if len(indices) == 1 or not self._try_together(launch, indices):
                    for index in indices:
                        self._run_alone(launch, index)

    def _bind(self, arguments: Sequence[Argument]) -> list[Array | None]:
        program = self._program
        if len(arguments) != len(program.argument_types):
            raise TypeError(f"{program.name}: found {len(arguments)} arguments, expected {len(program.argument_types)}")
        registers = program.registers.copy()
        for number, (argument, type_) in enumerate(zip(arguments, program.argument_types, strict=True)):
            _check_argument(argument, type_.element, f"argument {number} of {program.name}")
            held = argument if type_.element == "i32" else number
            registers[program.body.arguments[number]] = np.array([held], type_.dtype)
        return registers

    def _batch(self, launch: _Launch, indices: range, *, lockstep: bool) -> Batch:
        program = self._program
        geometry = Geometry(len(indices), program.shared_bytes, self._granule, program.threads)
        return Batch(program, geometry, indices.start, launch.blocks, launch.arguments, lockstep, launch.record)

    def _try_together(self, launch: _Launch, indices: range) -> bool:
        """NumPy takes little longer over several warps than over one. If anything goes wrong, nothing has happened."""
        batch = self._batch(launch, indices, lockstep=True)
        with suppress(HazardError, NotImplementedError):
            if not self._run_until_stuck(launch, batch):
                return True
        batch.undo()
        return False

    def _run_alone(self, launch: _Launch, index: int) -> None:
        """Running all warps in lockstep is far quicker, but can block where a GPU would not: after a branch, one side
        waits for the other. So a deadlock is believed only if it comes back with each warp running by itself.
        """
        try:
            batch = self._batch(launch, range(index, index + 1), lockstep=True)
            if self._run_until_stuck(launch, batch):
                batch.undo()
                if waits := self._run_until_stuck(launch, self._batch(launch, range(index, index + 1), lockstep=False)):
                    raise _deadlock(waits)
        except HazardError as error:
            error.workgroup = f"workgroup {index} of {self._program.name}"
            raise

    def _run_until_stuck(self, launch: _Launch, batch: Batch) -> list[Wait]:
        """Gives who is left waiting. If nobody is, the batch is finished and counted."""
        threads, lanes = batch.clocks.threads, batch.clocks.lanes
        thread_sets = [
            thread_set_of(row, lanes) for row in np.arange(threads).reshape(-1, threads if batch.lockstep else lanes)
        ]
        before = 0
        for waits in interleave(
            [self._body.run(LockstepGroup(batch, thread_set, launch.registers.copy())) for thread_set in thread_sets]
        ):
            if batch.clocks.now == before:
                return waits
            before = batch.clocks.now
        batch.check_exit()
        launch.statistics.add(_tally(batch))
        return []


def _check_argument(argument: object, type_: str, name: str) -> None:
    if type_ == "i32":
        fits, expected = isinstance(argument, int | np.integer) and -(2**31) <= argument < 2**31, "a 32-bit integer"
    elif type_ == "!llvm.ptr":
        fits, expected = isinstance(argument, TensorMap), "a TensorMap"
    else:
        is_bytes = isinstance(argument, np.ndarray) and argument.dtype == np.uint8 and argument.ndim == 1
        fits, expected = is_bytes and np.asarray(argument).flags.c_contiguous, "a contiguous 1-D array of uint8"
    if not fits:
        raise TypeError(f"{name}: found {argument!r}, expected {expected}")
    if isinstance(argument, TensorMap):
        argument.check(name)


def _tally(batch: Batch) -> Statistics:
    counts = batch.statistics.instructions
    for block, warps in batch.executions.items():
        for mnemonic, count in block.instructions.items():
            counts[mnemonic] += count * warps
    for mnemonic in counts:
        if mnemonic.startswith("wgmma."):
            counts[mnemonic] //= GROUP_WARPS
    return batch.statistics


def _deadlock(waits: list[Wait]) -> HazardError:
    threads: dict[str, list[Array]] = {}
    for site, thread_set, reason in waits:
        threads.setdefault(f"in {site} for {reason}", []).append(thread_set.threads)
    lanes = waits[0].thread_set.lanes
    lines = [f"{thread_set_of(np.sort(np.concatenate(parts)), lanes)} {what}" for what, parts in threads.items()]
    return HazardError("deadlock", f"never ends. Waiting: {'; '.join(lines)}", waits[0].site)
