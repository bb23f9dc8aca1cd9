"""Scalar and vector types by their MLIR names, and their sizes."""

from trilith.dialect.mlir import ir

HALF_TYPES = ("f16", "bf16")
FLOAT_TYPES = (*HALF_TYPES, "f32")


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def scalar(name: str) -> ir.Type:
    return ir.Type.parse(name)


def element_of(type_: ir.Type) -> ir.Type:
    """The element type of a vector, tensor or memref; a scalar type itself."""
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def is_float(type_: ir.Type) -> bool:
    return isinstance(element_of(type_), ir.FloatType)


def element_bytes(type_: ir.Type) -> int:
    return int(element_of(type_).width + 7) // 8
