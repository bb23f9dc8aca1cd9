"""Loading kernels and launching them."""

from collections.abc import Sequence

import numpy as np

from trilith._emulator.buffers import Buffer
from trilith._emulator.compiling import compile_program
from trilith._emulator.control import interleave
from trilith._emulator.footprints import CHUNK, Geometry
from trilith._emulator.hazards import HazardError
from trilith._emulator.program import Program
from trilith._emulator.statistics import Statistics
from trilith._emulator.teams import GROUP_WARPS, team_of
from trilith._emulator.tensor_maps import TensorMap
from trilith._emulator.values import Array
from trilith._emulator.workgroup import Strand, Wait, Workgroup

Argument = Array | int | TensorMap


def load(simt_ir: str) -> dict[str, "Kernel"]:
    """The kernels of a module at the simt stage. Print it with its locations, for reports to name source lines."""
    from trilith._emulator.reading import read_programs  # MLIR is slow to import.

    return {program.name: Kernel(program) for program in read_programs(simt_ir)}


class Kernel:
    def __init__(self, program: Program) -> None:
        self._program, self._body = program, compile_program(program)
        stores = [node.operand_types[0].bytes for node in program.body.walk() if node.name == "simt.shared_store"]
        self._geometry = Geometry(program.shared_bytes, min(stores, default=CHUNK), program.threads)

    def run(self, blocks: int, arguments: Sequence[Argument], statistics: Statistics) -> None:
        """Runs the workgroups one after another, changing buffers in place. The first hazard raises a HazardError."""
        registers = self._bind(arguments)
        with np.errstate(all="ignore"):
            for index in range(blocks):
                try:
                    statistics.add(self._run_workgroup(index, blocks, arguments, registers))
                except HazardError as error:
                    error.workgroup = f"workgroup {index} of {self._program.name}"
                    raise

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

    def _run_workgroup(
        self, index: int, count: int, arguments: Sequence[Argument], registers: list[Array | None]
    ) -> Statistics:
        """Running all warps in lockstep is far quicker, but can block where a GPU would not: after a branch, one side
        waits for the other. So a deadlock is believed only if it comes back with each warp running by itself.
        """
        for lockstep in (True, False):
            group = Workgroup(self._program, self._geometry, index, count, arguments, lockstep)
            waits = self._run_until_stuck(group, registers)
            if not waits:
                group.check_exit()
                return _tally(group)
            if lockstep:
                for buffer in group.arguments:
                    if isinstance(buffer, Buffer):
                        buffer.undo()
        raise _deadlock(waits)

    def _run_until_stuck(self, group: Workgroup, registers: list[Array | None]) -> list[Wait]:
        threads, lanes = self._program.threads, self._program.target.lanes
        teams = [team_of(row, lanes) for row in np.arange(threads).reshape(-1, threads if group.lockstep else lanes)]
        before = 0
        for waits in interleave([self._body.run(Strand(group, team, registers.copy())) for team in teams]):
            if group.clocks.now == before:
                return waits
            before = group.clocks.now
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


def _tally(group: Workgroup) -> Statistics:
    counts = group.statistics.instructions
    for block, warps in group.executions.items():
        for mnemonic, count in block.instructions.items():
            counts[mnemonic] += count * warps
    for mnemonic in counts:
        if mnemonic.startswith("wgmma."):
            counts[mnemonic] //= GROUP_WARPS
    return group.statistics


def _deadlock(waits: list[Wait]) -> HazardError:
    threads: dict[str, list[Array]] = {}
    for site, team, reason in waits:
        threads.setdefault(f"in {site} for {reason}", []).append(team.threads)
    lanes = waits[0].team.lanes
    lines = [f"{team_of(np.sort(np.concatenate(parts)), lanes)} {what}" for what, parts in threads.items()]
    return HazardError("deadlock", f"never ends. Waiting: {'; '.join(lines)}", waits[0].site)
