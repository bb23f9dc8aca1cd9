"""The types of a thread's values, and the rules on them that several ops share.

A kernel has thousands of ops and few types, so what is asked of a type is worked out once.
"""

from functools import cache
from typing import NamedTuple

from trilith.dialect.definition import InvalidError, Op
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_of
from trilith.dialect.targets import Target

BUFFER, TENSOR_MAP = "!llvm.ptr<1>", "!llvm.ptr"
NUMBERS = ("i1", "i8", "i16", "i32", "i64", "f32")  # that every target has


class Contents(NamedTuple):
    element: str
    length: int
    bits: int  # of all the elements


@cache
def spelling(type_: ir.Type) -> str:
    return str(type_)


@cache
def contents(type_: ir.Type) -> Contents:
    """What a scalar or a one-dimensional vector holds. Any other type holds nothing."""
    is_vector = isinstance(type_, ir.VectorType) and type_.rank == 1 and not type_.scalable
    element = element_of(type_) if is_vector else type_
    if not isinstance(element, ir.IntegerType | ir.FloatType):
        return Contents("", 0, 0)
    length = type_.shape[0] if is_vector else 1
    return Contents(str(element), length, length * element.width)


def fits_registers(type_: ir.Type, target: Target) -> bool:
    return contents(type_).element in NUMBERS + target.half_types


def require_types(op: Op, **expected: str) -> None:
    """Each keyword names an operand or a result, and spells its type."""
    for field, name in expected.items():
        if (found := spelling(getattr(op, field).type)) != name:
            raise InvalidError(f"{field} must be {name}, found {found}")


def require_range(op: Op, field: str, least: int, most: int) -> None:
    if not least <= (found := getattr(op, field)) <= most:
        raise InvalidError(f"{field} must be {least} to {most}, found {found}")
