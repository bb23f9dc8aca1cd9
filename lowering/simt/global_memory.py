"""Loads and stores between global memory and registers."""

from trilith.dialect import simt, tile
from trilith.dialect.definition import Value
from trilith.dialect.layout import LinearMap, RegisterLayout
from trilith.dialect.scalars import element_bytes, integer
from trilith.dialect.tile.copies import aligned_run, is_compact, view_run
from trilith.dialect.tile.types import element_type, is_tile, register_layout
from trilith.language.arithmetic import Expr, compare, lift
from trilith.lowering.simt.boxes import BoxAccess
from trilith.lowering.simt.registers import Registers, element_at, join, span, vector_type
from trilith.lowering.simt.thread import Thread, evaluate, rule


@rule(tile.View)
def _view(op: tile.View, thread: Thread) -> None:
    """Each access works out its own addresses."""


@rule(tile.Merge)
def _merge(op: tile.Merge, thread: Thread) -> None:
    thread.signature.buffers[op.result] = thread.signature.buffers[op.source].merged(op.groups)


@rule(tile.Size)
def _size(op: tile.Size, thread: Thread) -> Expr:
    return lift(thread.signature.buffers[op.buffer].sizes[op.axis])


def _runs(layout: RegisterLayout, longest: int, start: int = 0) -> list[list[int]]:
    """A thread's elements, cut into runs of consecutive indices."""
    length = 1
    while length < longest and length in layout.registers:
        length *= 2
    indices = span(layout.registers, start)
    return [indices[first : first + length] for first in range(0, len(indices), length)]


def first_holder(layout: RegisterLayout, thread: Thread) -> Expr:
    """Of the threads that hold the same elements, true in one."""
    copies = sum(1 << bit for bit, basis in enumerate(layout.threads.bases) if basis == 0)
    return (thread.number & copies) == 0 if copies else lift(True)


def _by_resource(view: tile.View, thread: Thread) -> bool:
    """Where there are buffer resources, any other masked access takes a branch."""
    return thread.target.buffer_resources and is_compact(view)


def load_global(op: tile.Load, thread: Thread) -> Expr | Registers:
    view, element = tile.view_of(op.source), element_type(op.source)
    layout = register_layout(op.result) if is_tile(op.result) else RegisterLayout((1, 1), (), (), ())
    box, loaded = BoxAccess(view, layout.threads, thread), Registers()
    if element == integer(1):  # It takes a byte, and is only ever loaded alone.
        offset, valid = box.element(0)
        return (
            element_at(Expr(simt.Load(box.pointer, offset.value, valid.value, vector_type(1, integer(8))).result), 0)
            != 0
        )
    runs = _runs(layout, view_run(view))
    type_, too_narrow = vector_type(len(runs[0]), element), len(runs[0]) * element_bytes(element) < 4
    # A scalar's plain load can use the scalar unit. The portable back end widens plain loads only.
    by_resource = _by_resource(view, thread) and is_tile(op.result) and not (thread.target.portable and too_narrow)
    for run in runs:
        if by_resource:
            access = simt.BufferLoad(box.pointer, box.base.value, box.in_resource(run[0]).value, type_)
        else:
            offset, valid = box.element(run[0])
            access = simt.Load(box.pointer, offset.value, valid.value, type_, view.cached_percent == 0)
        loaded.put(run, Expr(access.result))
    return loaded if is_tile(op.result) else element_at(loaded.take([0]), 0)


def store_global(destination: Value, layout: RegisterLayout, held: Registers, thread: Thread, start: int = 0) -> None:
    """`start` is the index in the box of the layout's first element."""
    view = tile.view_of(destination)
    box, storing = BoxAccess(view, layout.threads, thread), first_holder(layout, thread)
    for run in _runs(layout, view_run(view), start):
        if _by_resource(view, thread):
            simt.BufferStore(held.take(run).value, box.pointer, box.base.value, box.in_resource(run[0], storing).value)
        else:
            offset, valid = box.element(run[0])
            simt.Store(
                held.take(run).value, box.pointer, offset.value, (valid & storing).value, view.cached_percent == 0
            )


@rule(tile.Gather)
def _gather(op: tile.Gather, thread: Thread) -> Registers:
    memory, layout, rows = thread.signature.buffers[op.buffer], register_layout(op.result), thread.registers(op.rows)
    columns, (_, width) = layout.shape[1], memory.strides()
    first = thread[op.column] + evaluate(LinearMap.of(basis % columns for basis in layout.threads.bases), thread.number)
    loaded = Registers()
    for run in _runs(layout, min(columns, aligned_run(op.buffer, op.column))):
        place, step = divmod(run[0], columns)
        row = element_at(rows.take([place]), 0)
        valid = compare("below", row, memory.sizes[0]) & compare("below", first + step, memory.sizes[1])
        offset = memory.along(0, row) + memory.along(1, first) + width * step + memory.start()
        type_ = vector_type(len(run), element_type(op.result))
        loaded.put(run, Expr(simt.Load(memory.pointer, offset.value, valid.value, type_).result))
    return loaded


@rule(tile.AtomicAdd)
def write_indexed(op: tile.IndexedOp, thread: Thread) -> Expr | None:
    memory, layout = thread.signature.buffers[op.buffer], register_layout(op.values)
    values, storing, before = thread.registers(op.values), first_holder(layout, thread), []
    for position, index in enumerate(layout.indices()):
        place, value = element_at(thread[op.places], position), values.take([index])
        offset, valid = place.to(integer(64)) * memory.element_bytes, compare("below", place, memory.sizes[0]) & storing
        if isinstance(op, tile.Scatter):
            simt.Store(value.value, memory.pointer, offset.value, valid.value)
        else:
            before.append(
                Expr(simt.AtomicAdd(value.value, memory.pointer, offset.value, valid.value, value.type).result)
            )
    return join(before) if before else None
