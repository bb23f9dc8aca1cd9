"""What is known of a box's alignment, and so which hardware can copy it."""

from math import gcd, prod

from trilith.dialect.definition import Value
from trilith.dialect.layout import SharedLayout
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.layout.shared import panel_columns
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.strides import is_aligned, is_strided, static_strides
from trilith.dialect.structure import constant_of, name_of, producer
from trilith.dialect.targets import Target
from trilith.dialect.tile.memory import View, uneven_axes, unmerged, view_of
from trilith.dialect.tile.signs import may_straddle
from trilith.dialect.tile.types import bytes_of, shape_of, shared_layout

_TMA_ALIGNMENT = 128
_MOST_LISTED_ROWS = 16  # each takes instructions of its own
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
    if name_of(op) == "tile.unsigned":
        return divisor(op.value, depth)
    if name_of(op) not in ("arith.muli", *_SHARED_DIVISOR):
        return 1
    left, right = (divisor(operand, depth - 1) for operand in list(op.operands)[-2:])
    return gcd(left * right, VECTOR_BYTES) if name_of(op) == "arith.muli" else gcd(left, right)


def aligned_run(buffer: Value, *edges: Value) -> int:
    """How many elements of a row can be moved as one, given where in the row the access starts and stops."""
    memref = unmerged(buffer).type
    row = 1 if memref.shape[-1] == ir.ShapedType.get_dynamic_size() else memref.shape[-1]
    if is_strided(memref):
        *outer, last = static_strides(memref)
        row = gcd(row, *filter(None, outer)) if is_aligned(memref) and last == 1 else 1
    return gcd(VECTOR_BYTES // element_bytes(memref), row, *map(divisor, edges))


def view_run(view: View) -> int:
    last = len(view.extents) - 1
    limits = [limit for axis, limit in zip(view.limited, view.limits, strict=True) if axis == last]
    return gcd(aligned_run(view.buffer, view.origins[last], *limits), view.extents[last])


def is_compact(view: View) -> bool:
    """Whether a 32-bit offset from the box's origin is known to reach all of its elements."""
    memref, spanned = view.buffer.type, [axis for axis, extent in enumerate(view.extents) if extent > 1]
    strides, uneven = static_strides(memref), uneven_axes(view.buffer)
    if view.rows is not None or any(strides[axis] is None or axis in uneven for axis in spanned):
        return False
    return bool(sum(view.extents[axis] * (strides[axis] or 0) for axis in spanned) * element_bytes(memref) < 2**31)


def _vector_obstacle(view: View, laid_out_well: bool) -> str | None:
    if view_run(view) * element_bytes(view.buffer.type) < VECTOR_BYTES:
        return "its rows are not known to be 16-byte aligned"
    if not laid_out_well:
        return "the tile is not swizzled as the hardware expects"
    return None


def async_copy_obstacle(box: Value, slot: Value, warps: int, target: Target) -> str | None:
    """Why `warps` warps cannot copy this box with 16-byte asynchronous copies; None if they can."""
    view = view_of(box)
    if bytes_of(slot) < warps * target.lanes * VECTOR_BYTES:
        return "it has less than 16 bytes for each thread"
    has_own_addresses = view.shared_list is not None or is_strided(view.buffer.type)
    if target.transport == "lds" and not is_compact(view) and not has_own_addresses:
        return "its rows may lie further apart than a direct-to-LDS load reaches"
    return _vector_obstacle(view, shared_layout(slot).keeps_runs(VECTOR_BYTES // element_bytes(view.buffer.type)))


def is_plain(slot: Value) -> bool:
    """Whether a tile's rows are too short to be swizzled, which leaves it in row-major order."""
    return bytes_of(slot) // shape_of(slot)[0] <= VECTOR_BYTES


def tensor_box(view: View, slot: Value) -> tuple[int, ...]:
    """What one TMA instruction copies: one panel of the tile, and of a listed box one row."""
    first, *middle, last = view.extents
    panel = last if is_plain(slot) else panel_columns(shape_of(slot), element_bytes(view.buffer.type))
    return first if view.rows is None else 1, *middle, panel


def is_folded(view: View) -> bool:
    """Whether its tensor map does without the first axis, to stay within five dimensions. See `tensor_maps.py`."""
    extents, is_limited = view.extents, view.limited == (1,) and view.rows is None
    return is_strided(view.buffer.type) and is_limited and len(extents) == 4 and extents[0] == 1


def tensor_copy_obstacle(box: Value, slot: Value) -> str | None:
    """Why TMA cannot copy this box; None if it can."""
    view = view_of(box)
    rank, clipped = len(view.extents), [axis for axis in view.limited if axis or view.rows is None]
    if rank < 2 or 0 in view.buffer.type.shape:
        return "its buffer is a vector, or empty"
    if uneven_axes(view.buffer):
        return "its buffer has an axis with more than one stride"
    if view.shared_list is not None:
        return "its list is in shared memory"
    if len(view.limited) > 1 or rank - 1 in clipped or (clipped and view.rows is not None):
        return "only one axis may have a limit: not the last, and of a listed box the first"
    if view.extents[-1] != shape_of(slot)[1] and not is_plain(slot):
        return "its rows are not the tile's rows"
    piece = tensor_box(view, slot)
    if rank + 2 * len(clipped) - is_folded(view) > 5 or max(piece) > 256:
        return "a tensor map has at most 5 dimensions, a limit counting as two, and 256 elements along each"
    if shape_of(slot)[0] < 8 or prod(piece) * element_bytes(view.buffer.type) < _TMA_ALIGNMENT:
        return f"it has fewer than 8 rows, or parts of less than {_TMA_ALIGNMENT} bytes"
    if view.extents[0] // piece[0] > _MOST_LISTED_ROWS:
        return f"it lists more than {_MOST_LISTED_ROWS} rows"
    if any(may_straddle(view, axis) for axis in clipped):
        return "an axis with a limit needs an origin that is known not to be negative"
    swizzled = SharedLayout.swizzled(shape_of(slot), element_bytes(view.buffer.type))
    return _vector_obstacle(view, shared_layout(slot) == swizzled)
