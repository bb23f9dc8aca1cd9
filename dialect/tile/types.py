"""The `tile` dialect's types and attributes.

A tile in registers is a two-dimensional builtin tensor, so that `arith` and `math` ops apply to it. Once layouts are
inferred, its encoding is a `#tile.registers`.
"""

from functools import cache
from math import prod
from typing import Any

from trilith.dialect.definition import InvalidError, Value, require
from trilith.dialect.layout import RegisterLayout, Shape, SharedLayout, is_power_of_two
from trilith.dialect.mlir import ext, ir
from trilith.dialect.scalars import ELEMENTS, element_bytes, integer

ELEMENT_TYPES = tuple(ELEMENTS)
_MOST_ELEMENTS = 2**18  # more than any chip keeps in a multiprocessor


class Tile(ext.Dialect, name="tile"):  # type: ignore[call-arg]
    pass


class RegistersAttr(ext.Attribute, dialect=Tile, name="registers"):  # type: ignore[call-arg]
    """The bases of a RegisterLayout."""

    registers: Any
    lanes: Any
    warps: Any


class OffsetsAttr(ext.Attribute, dialect=Tile, name="offsets"):  # type: ignore[call-arg]
    """The bases of a SharedLayout."""

    offsets: Any


class BoxType(ext.Type, dialect=Tile, name="box"):  # type: ignore[call-arg]
    """A window on a buffer in global memory, of any rank. As a tile, its elements are taken in row-major order."""

    contents: Any


class SharedType(ext.Type, dialect=Tile, name="shared"):  # type: ignore[call-arg]
    """A tile in shared memory."""

    contents: Any


class RingType(ext.Type, dialect=Tile, name="queue"):  # type: ignore[call-arg]
    """A ring of shared tiles."""

    contents: Any


class MbarriersType(ext.Type, dialect=Tile, name="signals"):  # type: ignore[call-arg]
    """One mbarrier for each slot of a ring."""


@cache
def contents(type_: ir.Type) -> ir.RankedTensorType:
    """The tensor type inside a box, shared or ring type; a register tile's type itself."""
    return ir.TypeAttr(type_.contents).value if isinstance(type_, BoxType | SharedType | RingType) else type_


def is_tile(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def is_shared(value: Value) -> bool:
    return isinstance(value.type, SharedType)


def shape_of(value: Value) -> Shape:
    rows, columns = contents(value.type).shape
    return rows, columns


def element_type(value: Value) -> ir.Type:
    return contents(value.type).element_type


def bytes_of(value: Value) -> int:
    rows, columns = shape_of(value)
    return rows * columns * element_bytes(contents(value.type))


def has_layout(value: Value) -> bool:
    return contents(value.type).encoding is not None


def register_layout(value: Value) -> RegisterLayout:
    return _register_layout(value.type)


@cache
def _register_layout(type_: ir.Type) -> RegisterLayout:
    require(isinstance(type_.encoding, RegistersAttr), f"needs a register layout, found {type_}")
    rows, columns = type_.shape
    return RegisterLayout((rows, columns), *(tuple(ir.DenseI64ArrayAttr(bases)) for bases in type_.encoding.params))


def shared_layout(value: Value) -> SharedLayout:
    return _shared_layout(value.type)


@cache
def _shared_layout(type_: ir.Type) -> SharedLayout:
    encoding = contents(type_).encoding
    require(isinstance(encoding, OffsetsAttr), f"needs a shared layout, found {type_}")
    rows, columns = contents(type_).shape
    return SharedLayout((rows, columns), tuple(ir.DenseI64ArrayAttr(encoding.offsets)))


@cache
def tile_type(layout: RegisterLayout, element: ir.Type) -> ir.Type:
    bases = (ir.DenseI64ArrayAttr.get(list(part)) for part in (layout.registers, layout.lanes, layout.warps))
    return ir.RankedTensorType.get(list(layout.shape), element, RegistersAttr.get(*bases))


def shared_contents(layout: SharedLayout, element: ir.Type) -> ir.Type:
    encoding = OffsetsAttr.get(ir.DenseI64ArrayAttr.get(list(layout.offsets)))
    return ir.RankedTensorType.get(list(layout.shape), element, encoding)


_KINDS = {ir.RankedTensorType: "a register tile", BoxType: "a box", SharedType: "a shared tile", RingType: "a ring"}
# The verifier asks about each value, and a kernel has few types.
_well_formed: set[tuple[ir.Type, tuple[type, ...]]] = set()


def require_kind(value: Value, what: str, *kinds: type) -> None:
    """Checks that `value` is of one of these kinds of type, and well formed. The default is a register tile."""
    if (value.type, kinds) not in _well_formed:
        _check_kind(value, what, kinds or (ir.RankedTensorType,))
        _well_formed.add((value.type, kinds))


def _check_kind(value: Value, what: str, kinds: tuple[type, ...]) -> None:
    expected = " or ".join(_KINDS[kind] for kind in kinds)
    require(isinstance(value.type, kinds), f"{what} must be {expected}, found {value.type}")
    inner = contents(value.type)
    sized = isinstance(inner, ir.RankedTensorType) and all(map(is_power_of_two, inner.shape))
    require(sized, f"{what} must have extents that are powers of two, found {value.type}")
    require(str(inner.element_type) in ELEMENT_TYPES, f"{what} must hold {', '.join(ELEMENT_TYPES)}, found {inner}")
    require(prod(inner.shape) <= _MOST_ELEMENTS, f"{what} must have at most {_MOST_ELEMENTS} elements, found {inner}")
    if isinstance(value.type, BoxType):
        return
    require(inner.rank == 2, f"{what} must have two dimensions, found {value.type}")
    require(is_tile(value) or str(inner.element_type) != "i1", f"{what} cannot keep i1 in shared memory")
    if has_layout(value):
        valid = register_layout(value).is_canonical if is_tile(value) else shared_layout(value).is_valid
        require(valid, f"{what} has a layout that does not cover each element once: {inner.encoding}")


def require_i32(value: Value, what: str) -> None:
    if value.type != integer(32):
        raise InvalidError(f"{what} must be an i32, found {value.type}")


def require_same_element(first: Value, second: Value) -> None:
    if element_type(first) != element_type(second):
        raise InvalidError(f"element types must agree, found {element_type(first)} and {element_type(second)}")


def require_layout(value: Value, what: str, expected: RegisterLayout) -> None:
    if (found := register_layout(value)) != expected:
        raise InvalidError(f"{what} has the wrong layout\n  found:    {found}\n  expected: {expected}")
