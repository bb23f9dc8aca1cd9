"""Asynchronous copies from global to shared memory."""

from itertools import product
from math import prod

from trilith.dialect import simt, tile
from trilith.dialect.layout import LinearMap, log2
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.scalars import element_bytes
from trilith.dialect.simt.copies import IMMEDIATES
from trilith.dialect.tile.copies import is_compact, is_folded, is_plain, tensor_box
from trilith.dialect.tile.types import bytes_of, shared_layout
from trilith.language.arithmetic import Expr, clamp, lift
from trilith.lowering.simt.boxes import BoxAccess, Room, all_of, listed_row, room
from trilith.lowering.simt.registers import span
from trilith.lowering.simt.synchronization import in_leader, in_one_lane, mbarrier_address
from trilith.lowering.simt.tensor_maps import TensorMap
from trilith.lowering.simt.thread import Thread, rule


@rule(tile.TensorCopy)
def _tensor_copy(op: tile.TensorCopy, thread: Thread) -> None:
    view = tile.view_of(op.source)
    box, width = tensor_box(view, op.destination), element_bytes(view.buffer.type)
    limited = view.limited[0] if view.limited and view.rows is None else None
    tensor_map = TensorMap(view.buffer.arg_number, box, limited, width, not is_plain(op.destination), is_folded(view))
    with in_leader(thread), in_one_lane():
        pieces = _pieces(view, tensor_map, thread)
        barrier = mbarrier_address(op.mbarriers, op.count, thread).value
        simt.MbarrierExpect(barrier, bytes_of(op.destination))
        for number, (start, (column, *outer)) in enumerate(product(range(0, view.extents[-1], box[-1]), pieces)):
            address = thread[op.destination] + number * prod(box) * width
            coordinates = [each.value for each in (column + start, *outer)]
            source = thread.signature.tensor_map(tensor_map)
            simt.TensorCopy(address.value, source, barrier, coordinates, view.cached_percent)


def _pieces(view: tile.View, tensor_map: TensorMap, thread: Thread) -> list[list[Expr]]:
    """The coordinates of the box, or of each of its listed rows."""
    origins = [thread[origin] for origin in view.origins]
    rooms = [room(view, axis, thread) for axis in range(len(origins))]
    inside = all_of([each.holds_any(view.extents[axis]) for axis, each in enumerate(rooms) if each is not None])
    if view.rows is not None:
        rows = (listed_row(view, lift(step), thread) for step in range(view.extents[0]))
        return [tensor_map.coordinates([row, *origins[1:]], inside & valid) for row, valid in rows]
    axis = tensor_map.limited
    if axis is None:
        return [tensor_map.coordinates(origins, inside)]
    limited = rooms[axis]
    assert isinstance(limited, Room)  # as the op's rules demand
    valid, memory = clamp(limited.left, 0, view.extents[axis]), thread.signature.buffers[view.buffer]
    return [tensor_map.coordinates(origins, inside, valid, memory)]


@rule(tile.AsyncCopy)
def _async_copy(op: tile.AsyncCopy, thread: Thread) -> None:
    """Consecutive threads write consecutive chunks, as direct-to-LDS loads must, and so read in swizzled order."""
    view, lanes = tile.view_of(op.source), thread.target.lanes
    threads = thread.warps * lanes
    chunks = shared_layout(op.destination).offsets[log2(VECTOR_BYTES // element_bytes(view.buffer.type)) :]
    box = BoxAccess(view, LinearMap(chunks[: log2(threads)]), thread)
    direct = thread.target.transport == "lds"
    first = thread[op.destination] + (thread.warp * lanes if direct else thread.number) * VECTOR_BYTES
    indices = span(chunks[log2(threads) :])
    box.read_list(indices)
    size = box.valid_bytes() if direct and is_compact(view) else None
    for number, index in enumerate(indices):
        place = number * threads * VECTOR_BYTES
        if size is not None:
            own, step = box.in_sized_resource(index)
            immediate = place % IMMEDIATES if place % IMMEDIATES <= step else 0  # No valid offset may turn negative.
            address, offset = first + (place - immediate), own + (step - immediate)
            simt.SizedLoadToShared(address.value, box.pointer, box.base.value, offset.value, size.value, immediate)
            continue
        address = first + place
        if direct and is_compact(view):
            simt.LoadToShared(address.value, box.pointer, box.base.value, box.in_resource(index).value)
        else:
            offset, valid = box.element(index)
            (simt.GatherToShared if direct else simt.AsyncCopy)(address.value, box.pointer, offset.value, valid.value)
    if not direct:
        simt.AsyncCommit()


@rule(tile.EmptyCopy)
def _empty_copy(op: tile.EmptyCopy, thread: Thread) -> None:
    simt.AsyncCommit()


@rule(tile.CopyWait)
def _copy_wait(op: tile.CopyWait, thread: Thread) -> None:
    (simt.LoadWait if thread.target.transport == "lds" else simt.AsyncWait)(op.pending)
