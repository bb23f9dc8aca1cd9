"""What is known of a box's alignment, and so which hardware can copy it."""

from math import gcd

from trilith.dialect.definition import Value
from trilith.dialect.layout import SharedLayout
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import constant_of, name_of, producer
from trilith.dialect.tile.memory import View, view_of
from trilith.dialect.tile.types import bytes_of, shape_of, shared_layout

_SHARED_DIVISOR = ("arith.addi", "arith.subi", "arith.minsi", "arith.maxsi", "arith.select")


def divisor(value: Value, depth: int = 8) -> int:
    """A power of two, at most 16, that is known to divide an integer."""
    op = producer(value)
    if (known := constant_of(value)) is not None:
        return gcd(int(known), VECTOR_BYTES)
    if depth == 0:
        return 1
    if op is None:
        loop = value.owner.owner
        is_counter = name_of(loop) == "scf.for" and value == value.owner.arguments[0]
        return gcd(divisor(loop.operands[0], depth - 1), divisor(loop.operands[2], depth - 1)) if is_counter else 1
    if name_of(op) not in ("arith.muli", *_SHARED_DIVISOR):
        return 1
    left, right = (divisor(operand, depth - 1) for operand in list(op.operands)[-2:])
    return gcd(left * right, VECTOR_BYTES) if name_of(op) == "arith.muli" else gcd(left, right)


def aligned_run(buffer: Value, *edges: Value) -> int:
    """How many elements of a row can be moved as one, given where in the row the access starts and stops."""
    memref = buffer.type
    row = 1 if memref.shape[-1] == ir.ShapedType.get_dynamic_size() else memref.shape[-1]
    return gcd(VECTOR_BYTES // element_bytes(memref), row, *map(divisor, edges))


def view_run(view: View) -> int:
    last = len(view.extents) - 1
    limits = [limit for axis, limit in zip(view.limited, view.limits, strict=True) if axis == last]
    return gcd(aligned_run(view.buffer, view.origins[last], *limits), view.extents[last])


def _vector_obstacle(view: View, slot: Value) -> str | None:
    width = element_bytes(view.buffer.type)
    if view_run(view) * width < VECTOR_BYTES:
        return "its rows are not known to be 16-byte aligned"
    if view.extents[-1] != shape_of(slot)[1]:
        return "its rows are not the tile's rows"
    if shared_layout(slot) != SharedLayout.swizzled(shape_of(slot), width):
        return "the tile is not swizzled as the hardware expects"
    return None


def async_copy_obstacle(box: Value, slot: Value, threads: int) -> str | None:
    """Why `threads` threads cannot copy this box with 16-byte asynchronous copies; None if they can."""
    if bytes_of(slot) < threads * VECTOR_BYTES:
        return "it has less than 16 bytes for each thread"
    return _vector_obstacle(view_of(box), slot)


def tensor_copy_obstacle(box: Value, slot: Value) -> str | None:
    """Why TMA cannot copy this box; None if it can."""
    view = view_of(box)
    if len(view.limited) > 1 or len(view.extents) - 1 in view.limited:
        return "only one axis may have a limit, and not the last"
    if len(view.extents) + 2 * len(view.limited) > 5 or max(view.extents[:-1], default=1) > 256:
        return "a tensor map has at most 5 dimensions, a limit counting as two, and 256 elements along each"
    if shape_of(slot)[0] < 8 or 0 in view.buffer.type.shape:
        return "it has fewer than 8 rows, or its buffer is empty"
    return _vector_obstacle(view, slot)
