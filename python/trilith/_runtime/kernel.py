"""One compiled kernel of a program."""

from dataclasses import dataclass, field
from functools import cached_property

from trilith.dialect.targets import ALL_TARGETS
from trilith.lowering.nvidia.ptxas import PtxasReport, find_ptxas, run_ptxas


@dataclass(frozen=True)
class Kernel:
    """NVIDIA's driver assembles PTX itself, so there `binary`, `registers` and `spill_bytes` run ptxas on first use."""

    name: str
    shared_bytes: int
    assembly: str = field(repr=False)  # PTX, or AMD assembly
    _target: str = field(repr=False)
    _image: bytes = field(repr=False)  # what the driver loads
    _registers: int | None = field(repr=False)
    _spill_bytes: int | None = field(repr=False)

    @property
    def binary(self) -> bytes:
        """A cubin or a code object. A cubin needs ptxas."""
        return self._ptxas_report.cubin if self._is_ptx else self._image

    @property
    def registers(self) -> int | None:
        """For each thread. None for PTX where ptxas is missing."""
        return self._ptxas_report.registers if self._is_ptx and find_ptxas() else self._registers

    @property
    def spill_bytes(self) -> int | None:
        """None for PTX where ptxas is missing."""
        return self._ptxas_report.spill_bytes if self._is_ptx and find_ptxas() else self._spill_bytes

    @property
    def _is_ptx(self) -> bool:
        return ALL_TARGETS[self._target].vendor == "nvidia"

    @cached_property
    def _ptxas_report(self) -> PtxasReport:
        return run_ptxas(self.assembly, self._target)
