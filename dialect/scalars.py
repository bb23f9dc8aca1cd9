"""The element types, as rows of data, and scalar types by their MLIR names.

Types can be kept for good, since the process has one context and never closes it.
"""

from dataclasses import dataclass
from functools import cache

from trilith.dialect.mlir import ir


@dataclass(frozen=True)
class ElementInfo:
    exponent_bits: int = 0  # none in an integer
    native_mma: bool = False  # the matrix units take it as it is, at their full rate

    @property
    def lacks_range(self) -> bool:
        """Whether it is a float that overflows or underflows where f32 does not."""
        return 0 < self.exponent_bits < ELEMENTS["f32"].exponent_bits


# What a tile can hold. MLIR knows their widths.
ELEMENTS = {
    "i1": ElementInfo(),
    "i32": ElementInfo(),
    "i64": ElementInfo(),
    "f16": ElementInfo(exponent_bits=5, native_mma=True),
    "bf16": ElementInfo(exponent_bits=8, native_mma=True),
    "f32": ElementInfo(exponent_bits=8),
}
FLOAT_TYPES = tuple(name for name, row in ELEMENTS.items() if row.exponent_bits)
MMA_TYPES = tuple(name for name, row in ELEMENTS.items() if row.native_mma)


@cache
def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


@cache
def f32() -> ir.Type:
    return ir.F32Type.get()


@cache
def scalar(name: str) -> ir.Type:
    return ir.Type.parse(name)


def element_of(type_: ir.Type) -> ir.Type:
    """The element type of a vector, tensor or memref; a scalar type itself."""
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def element_info(type_: ir.Type) -> ElementInfo:
    return ELEMENTS[str(element_of(type_))]


def is_float(type_: ir.Type) -> bool:
    return isinstance(element_of(type_), ir.FloatType)


@cache
def element_bytes(type_: ir.Type) -> int:
    return int(element_of(type_).width + 7) // 8
