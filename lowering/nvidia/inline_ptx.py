"""One PTX instruction as inline assembly.

Memory and matrix instructions are written this way because LLVM then leaves their order and their immediate offsets
alone. ptxas sees no difference, and schedules them freely.
"""

import re
from collections.abc import Sequence
from functools import cache

from trilith.dialect.definition import Value, require
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.simt.types import spelling
from trilith.lowering.llvm.builder import struct
from trilith.lowering.llvm.kernel import KernelBuilder

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f", "!llvm.ptr": "l", "!llvm.ptr<1>": "l"}
_CLOBBER = "~{memory}"


class Instruction:
    """Collects operands, giving the text that stands for each. Results are declared before any other operand."""

    def __init__(self, kernel: KernelBuilder) -> None:
        self._kernel = kernel
        self._results: list[ir.Type] = []
        self._operands: list[Value] = []
        self._constraints: list[str] = []

    def writes(self, types: Sequence[ir.Type]) -> str:
        assert not self._constraints, "results come first"
        self._results = list(types)
        self._constraints = [f"={_CONSTRAINTS[spelling(type_)]}" for type_ in types]
        return _braces([f"${number}" for number in range(len(types))])

    def updates(self, values: Sequence[Value]) -> str:
        """Results that start out as `values`, in the same registers."""
        text = self.writes([value.type for value in values])
        self._operands += values
        self._constraints += map(str, range(len(values)))
        return text

    def read(self, value: Value) -> str:
        self._operands.append(value)
        self._constraints.append(_CONSTRAINTS[spelling(value.type)])
        return f"${len(self._constraints) - 1}"

    def reads(self, values: Sequence[Value]) -> str:
        return _braces([self.read(value) for value in values])

    def shared(self, address: Value) -> str:
        """The operand for a simt shared address."""
        kernel = self._kernel
        base, constant = kernel.split(kernel.registers.scalar(address))
        return f"[{self.read(kernel.add(base, kernel.shared_start))}+{constant}]"

    def global_(self, buffer: Value, offset: Value) -> str:
        kernel = self._kernel
        base, constant = kernel.split(kernel.registers.scalar(offset))
        return f"[{self.read(kernel.offset_pointer(kernel.registers.scalar(buffer), base))}+{constant}]"

    def guard(self, mask: Value) -> str:
        """The prefix that makes the instruction depend on a simt i1."""
        predicate = self._kernel.registers.scalar(mask)
        return "" if self._kernel.known(predicate) else f"@{self.read(predicate)} "

    def emit(self, text: str) -> list[Value]:
        kernel, types = self._kernel, self._results
        op = kernel.create(
            "llvm.inline_asm",
            [struct(types)] if len(types) > 1 else types,
            self._operands,
            asm_string=ir.StringAttr.get(text),
            constraints=ir.StringAttr.get(",".join([*self._constraints, _CLOBBER])),
            has_side_effects=ir.UnitAttr.get(),
        )
        return kernel.fields(op.result, types) if len(types) > 1 else list(op.results)


def _braces(registers: Sequence[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def mark_convergent(llvm_ir: str) -> str:
    """Stops LLVM copying a warp-wide instruction into both arms of a divergent branch. MLIR's op has no such flag."""
    return re.sub(r"(?m) asm sideeffect .*\)$", r"\g<0> convergent", llvm_ir)


def check_inline_asm(op: ir.OpView) -> None:
    """LLVM passes the text on unread, but ends the process over a constraint or a `$` that it cannot resolve."""
    results = list(op.results.types)
    if results and isinstance(results[0], upstream("llvm").StructType):
        results = list(results[0].body)
    operands, attributes = tuple(operand.type for operand in op.operands), op.attributes
    _check_constraints(attributes["constraints"].value, tuple(results), operands)
    count = len(results) + len(operands)
    for digits in re.findall(r"\$(\d*)", attributes["asm_string"].value):
        require(digits and int(digits) < count, f"has {count} operands, found '${digits}' in its text")
    require("operand_attrs" not in attributes and "asm_dialect" not in attributes, "takes plain operands only")


@cache
def _check_constraints(text: str, results: tuple[ir.Type, ...], operands: tuple[ir.Type, ...]) -> None:
    found = [item for item in text.split(",") if item not in ("", _CLOBBER)]
    count = len(results) + len(operands)
    require(len(found) == count, f"needs {count} constraints, found {len(found)}")
    for number, (constraint, type_) in enumerate(zip(found, results + operands, strict=True)):
        letter = _CONSTRAINTS.get(spelling(type_))
        require(letter, f"has no register for {type_}")
        operand = number - len(results)
        tied = 0 <= operand < len(results) and constraint == str(operand) and results[operand] == type_
        expected = letter if operand >= 0 else f"={letter}"
        require(tied or constraint == expected, f"needs the constraint '{expected}' for {type_}, found '{constraint}'")
