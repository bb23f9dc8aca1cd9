"""What a vendor supplies, for one target, to take simt code down to what its driver loads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trilith.dialect import simt
from trilith.dialect.mlir import ir
from trilith.lowering.llvm.kernel import Rule
from trilith.lowering.llvm.registers import RoundPair


@dataclass(frozen=True)
class MachineCode:
    """One compiled kernel."""

    name: str
    assembly: str  # PTX, or AMD assembly
    image: bytes  # what the driver loads: the PTX, or a linked code object
    registers: int | None  # for each thread; None where the driver has yet to allocate them
    spill_bytes: int | None


@dataclass(frozen=True)
class Backend:
    # From simt to the LLVM dialect
    dialect: str  # that holds the vendor's ops
    rules: Mapping[str, Rule]
    round_pair: RoundPair
    function_attributes: Callable[[simt.Kernel], dict[str, ir.Attribute]]
    declare_shared: Callable[[int], dict[str, ir.Attribute]]  # the attributes of a global of so many bytes

    # From the LLVM dialect to machine code
    allowed: Mapping[
        str, Callable[[ir.OpView], None] | None
    ]  # the vendor's ops, each with any further check that it needs
    check_function: Callable[[ir.OpView], None]
    generate: Callable[[str, str], MachineCode]  # from a kernel's name and its LLVM IR
