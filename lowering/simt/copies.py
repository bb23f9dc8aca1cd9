"""Asynchronous copies from global to shared memory."""

from trilith.dialect import simt, tile
from trilith.dialect.arithmetic import clamp, where
from trilith.dialect.layout import LinearMap, log2
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.layout.shared import panel_columns
from trilith.dialect.scalars import element_bytes, integer
from trilith.dialect.tile.types import bytes_of, shape_of, shared_layout
from trilith.lowering.simt.boxes import BoxAccess, all_of, room
from trilith.lowering.simt.registers import span
from trilith.lowering.simt.synchronization import in_leader, in_one_lane, mbarrier_address
from trilith.lowering.simt.tensor_maps import TensorMap
from trilith.lowering.simt.thread import Thread, rule

_OUT_OF_RANGE = -(2**31)


@rule(tile.TensorCopy)
def _tensor_copy(op: tile.TensorCopy, thread: Thread) -> None:
    view, (rows, columns) = tile.view_of(op.source), shape_of(op.destination)
    width = element_bytes(view.buffer.type)
    panel = panel_columns((rows, columns), width)
    limited = view.limited[0] if view.limited else None
    tensor_map = TensorMap(view.buffer.arg_number, (*view.extents[:-1], panel), limited, width)
    with in_leader(thread), in_one_lane():
        rooms = [room(view, axis, thread) for axis in range(len(view.extents))]
        inside = all_of([left > 0 for left in rooms if left is not None])
        left = None if limited is None else rooms[limited]
        valid = None if limited is None or left is None else clamp(left, 0, view.extents[limited])
        column, *outer = tensor_map.coordinates([thread[origin] for origin in view.origins], inside, valid)
        barrier = mbarrier_address(op.mbarriers, op.count, thread).value
        simt.MbarrierExpect(barrier, bytes_of(op.destination))
        for start in range(0, columns, panel):
            address = thread[op.destination] + start * rows * width
            coordinates = [each.value for each in (column + start, *outer)]
            simt.TensorCopy(address.value, thread.signature.tensor_map(tensor_map), barrier, coordinates)


@rule(tile.AsyncCopy)
def _async_copy(op: tile.AsyncCopy, thread: Thread) -> None:
    """Consecutive threads write consecutive chunks, as direct-to-LDS loads must, and so read in swizzled order."""
    view, lanes = tile.view_of(op.source), thread.target.lanes
    threads = thread.warps * lanes
    chunks = shared_layout(op.destination).offsets[log2(VECTOR_BYTES // element_bytes(view.buffer.type)) :]
    box = BoxAccess(view, LinearMap(chunks[: log2(threads)]), thread)
    direct = thread.target.transport == "lds"
    first = thread[op.destination] + (thread.warp * lanes if direct else thread.number) * VECTOR_BYTES
    for number, index in enumerate(span(chunks[log2(threads) :])):
        address = first + number * threads * VECTOR_BYTES
        offset, valid = box.element(index, 0 if direct else box.base)
        if direct:
            within = where(valid, offset.to(integer(32)), _OUT_OF_RANGE)
            simt.LoadToShared(address.value, box.pointer, box.base.value, within.value)
        else:
            simt.AsyncCopy(address.value, box.pointer, offset.value, valid.value)
    if not direct:
        simt.AsyncCommit()


@rule(tile.CopyWait)
def _copy_wait(op: tile.CopyWait, thread: Thread) -> None:
    (simt.LoadWait if thread.target.transport == "lds" else simt.AsyncWait)(op.pending)
