"""Arithmetic, reductions and changes of shape."""

from collections.abc import Callable
from functools import reduce
from operator import add, or_

from trilith.dialect import simt, tile
from trilith.dialect.layout import LinearMap, RegisterLayout, bits_of
from trilith.dialect.layout.linear import axis_mask, transpose_index
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, integer
from trilith.dialect.structure import emit, name_of, producer
from trilith.dialect.tile.types import element_type, is_shared, is_tile, register_layout, shape_of
from trilith.language.arithmetic import Expr, lift, maximum, minimum, where
from trilith.lowering.simt.registers import Registers, element_at, join, shuffle, span, vector_type
from trilith.lowering.simt.thread import Thread, evaluate, rule, thread_type
from trilith.passes.base import PassError

_COMBINERS: dict[str, Callable[[Expr, Expr], Expr]] = {"sum": add, "max": maximum, "min": minimum}
_SIGNED_PREDICATES = range(6)


@rule("arith", "math")
def _elementwise(op: ir.OpView, thread: Thread) -> list[Expr]:
    if name_of(op) not in simt.UPSTREAM_OPS:
        raise PassError(op, "has no counterpart in the simt dialect")
    attributes = {name: op.attributes[name] for name in op.attributes}
    result = op.results[0]
    if name_of(op) == "arith.constant" and is_tile(result):
        scalar = emit("arith.constant", [], [element_type(result)], value=attributes["value"].get_splat_value())
        return [Expr(scalar.result).broadcast([register_layout(result).count])]
    operands = _against_coordinates(op, thread) or [thread[operand] for operand in op.operands]
    return [Expr(emit(name_of(op), [each.value for each in operands], [thread_type(result)], **attributes).result)]


def _against_coordinates(op: ir.OpView, thread: Thread) -> list[Expr] | None:
    """The operands of a mask `iota < bound`, with the thread's own part of the iota moved to the bound's side.

    Each element then compares an immediate with one register a row, where it would have needed a register of its own.
    """
    if name_of(op) != "arith.cmpi" or op.attributes["predicate"].value not in _SIGNED_PREDICATES:
        return None
    if not isinstance(iota := producer(op.operands[0]), tile.Iota):
        return None
    own, offsets = _coordinates(iota, thread)
    return [offsets, maximum(thread[op.operands[1]], -1) - own]  # The clamp keeps the difference from wrapping.


def _coordinates(op: tile.Iota, thread: Thread) -> tuple[Expr, Expr]:
    """The coordinate of the thread's first element, and each element's constant distance from it."""
    layout = register_layout(op.result)

    def coordinate(index: int) -> int:
        return divmod(index, layout.shape[1])[op.axis]

    offsets = [coordinate(index) for index in layout.indices()]
    constants = {offset: lift(offset).value for offset in offsets}
    vector = emit(
        "vector.from_elements", [constants[each] for each in offsets], [vector_type(len(offsets), integer(32))]
    )
    return evaluate(LinearMap.of(map(coordinate, layout.threads.bases)), thread.number), Expr(vector.result)


@rule(tile.Iota)
def _iota(op: tile.Iota, thread: Thread) -> Expr:
    own, offsets = _coordinates(op, thread)
    return offsets + own


@rule(tile.Splat)
def _splat(op: tile.Splat, thread: Thread) -> Expr:
    return thread[op.value].broadcast([register_layout(op.result).count])


def _moved(op: tile.Broadcast | tile.Slice, thread: Thread, source_of: Callable[[int, int], tuple[int, int]]) -> Expr:
    """The result of an op that takes each (row, column) from the place in its source that `source_of` gives."""
    columns, result = shape_of(op.source)[1], register_layout(op.result)
    places = (source_of(*divmod(index, result.shape[1])) for index in result.indices())
    return thread.registers(op.source).take([row * columns + column for row, column in places])


@rule(tile.Broadcast)
def _broadcast(op: tile.Broadcast, thread: Thread) -> Expr:
    rows, columns = shape_of(op.source)
    return _moved(op, thread, lambda row, column: (row % rows, column % columns))


@rule(tile.Slice)
def _slice(op: tile.Slice, thread: Thread) -> Expr:
    top, left = op.offsets
    return _moved(op, thread, lambda row, column: (top + row, left + column))


@rule(tile.Reshape)
def _reshape(op: tile.Reshape, thread: Thread) -> Expr:
    return thread[op.source]


@rule(tile.Transpose)
def _transpose(op: tile.Transpose, thread: Thread) -> Expr | Registers:
    if is_shared(op.source):
        return thread[op.source]
    source = register_layout(op.source)
    return Registers.of([transpose_index(index, source.shape) for index in source.indices()], thread[op.source])


@rule(tile.Concat)
def _concat(op: tile.Concat, thread: Thread) -> Registers:
    result, layout, columns = Registers(), register_layout(op.parts[0]), shape_of(op.result)[1]
    places = [divmod(index, layout.shape[1]) for index in layout.indices()]
    step = layout.shape[1] if op.axis else layout.shape[0] * columns
    for number, part in enumerate(op.parts):
        result.put([number * step + row * columns + column for row, column in places], thread[part])
    return result


def _exchange(vector: Expr, lane_bit: int) -> Expr:
    """What the lane across `lane_bit` holds."""
    count = vector.shape[0]
    if count * element_bytes(vector.type) < 4:
        twice = _exchange(join([vector, vector]), lane_bit)
        return shuffle(twice, twice, range(count))
    return Expr(simt.ShuffleXor(vector.value, 1 << lane_bit, vector.type).result)


def _lane_has(thread: Thread, lane_bit: int) -> Expr:
    return (thread.number & 1 << lane_bit) != 0


def _within_thread(
    op: tile.Reduce | tile.Fold, along: int, combine: Callable[[Expr, Expr], Expr], thread: Thread
) -> tuple[Expr, list[int]]:
    """Combines the registers that differ in the bits of `along`. Gives what is left, and its register bases."""
    vector, bases = thread[op.source], list(register_layout(op.source).registers)
    if combine is add and (source := producer(op.source)) is not None and name_of(source) == "arith.mulf":
        # In a chain, each product joins its addition as one instruction. Two chains hide each other's latency.
        held, steps = Registers.of(span(bases), vector), [basis for basis in bases if basis & along][1:]
        bases = [basis for basis in bases if basis not in steps]
        vector = reduce(add, (held.take(span(bases, start)) for start in span(steps)))
    for basis in [basis for basis in bases if basis & along]:
        held = Registers.of(span(bases), vector)
        bases.remove(basis)
        vector = combine(held.take(span(bases)), held.take(span(bases, basis)))
    return vector, bases


@rule(tile.Reduce)
def _reduce(op: tile.Reduce, thread: Thread) -> Expr:
    layout, combine = register_layout(op.source), _COMBINERS[op.kind]
    along = axis_mask(layout.shape, op.axis)
    vector, _ = _within_thread(op, along, combine, thread)
    lane_bits = [lane_bit for lane_bit, basis in enumerate(layout.lanes) if basis & along]
    # Lanes that hold copies would be summed twice, but change no maximum or minimum.
    whole_warp = all(basis & along or (basis == 0 and op.kind != "sum") for basis in layout.lanes)
    if lane_bits and whole_warp and thread.target.warp_reductions and vector.element == integer(32):
        return Expr(simt.WarpReduce(vector.value, op.kind, vector.type).result)
    for lane_bit in lane_bits:
        vector = combine(vector, _exchange(vector, lane_bit))
    return vector


@rule(tile.Bound)
def _bound(op: tile.Bound, thread: Thread) -> Expr:
    if thread.target.ballots and op.result.type == integer(1):
        flags = (element_at(thread[op.source], place) for place in range(register_layout(op.source).count))
        return Expr(simt.Vote(reduce(or_, flags).value, integer(1)).result)
    vector, _ = _within_thread(op, -1, maximum if op.result.type == integer(32) else or_, thread)
    vector = vector.to(integer(32))
    lane_bits = [lane_bit for lane_bit, basis in enumerate(register_layout(op.source).lanes) if basis]
    if lane_bits and thread.target.warp_reductions:
        return element_at(Expr(simt.WarpReduce(vector.value, "max", vector.type).result), 0).to(op.result.type)
    for lane_bit in lane_bits:
        vector = maximum(vector, _exchange(vector, lane_bit))
    return Expr(simt.Uniform(element_at(vector, 0).value, integer(32)).result).to(op.result.type)


@rule(tile.Fold)
def _fold(op: tile.Fold, thread: Thread) -> Expr:
    """Of two lanes that are summed, each finishes half of the sums, so every step sends half as much."""
    layout = register_layout(op.source)
    along = (op.group - 1) * layout.shape[1]
    vector, bases = _within_thread(op, along, add, thread)
    for lane_bit, (old, new) in enumerate(zip(layout.lanes, register_layout(op.result).lanes, strict=True)):
        if old & along and new:
            held, upper = Registers.of(span(bases), vector), _lane_has(thread, lane_bit)
            taken = new if new < layout.shape[1] else new * op.group
            bases.remove(taken)
            low, high = held.take(span(bases)), held.take(span(bases, taken))
            vector = where(upper, high, low) + _exchange(where(upper, low, high), lane_bit)
        elif old & along:
            vector = vector + _exchange(vector, lane_bit)
    return vector


@rule(tile.Scan)
def _scan(op: tile.Scan, thread: Thread) -> Expr:
    """Doubles the length of the runs that are summed: each upper half adds the total of its lower half."""
    layout = register_layout(op.source)
    sums = totals = thread[op.source]
    for basis in bits_of(axis_mask(layout.shape, op.axis)):
        if basis in layout.lanes:
            others = _exchange(totals, layout.lanes.index(basis))
            sums = where(_lane_has(thread, layout.lanes.index(basis)), sums + others, sums)
        else:
            others = Registers.of(layout.indices(), totals).take(span(layout.registers, basis))
            upper = [place + layout.count * bool(index & basis) for place, index in enumerate(layout.indices())]
            sums = shuffle(sums, sums + others, upper)
        totals = totals + others
    return sums


@rule(tile.Pick)
def _pick(op: tile.Pick, thread: Thread) -> Expr:
    layout, along, member = register_layout(op.source), (op.group - 1) * op.stride, op.member * op.stride
    runs = span([basis for basis in layout.registers if not basis & along])
    vector = thread.registers(op.source).take([run | member & sum(layout.registers) for run in runs])
    for lane_bit, basis in enumerate(layout.lanes):
        if basis & along:
            upper, lower = (vector, _exchange(vector, lane_bit))[:: 1 if member & basis else -1]
            vector = where(_lane_has(thread, lane_bit), upper, lower)
    return Registers.of(runs, vector).take([index & ~along for index in layout.indices()])


@rule(tile.Convert)
def _convert(op: tile.Convert, thread: Thread) -> Registers:
    """Trades lane bits for register bits one at a time: each lane keeps half of its elements and swaps the rest."""
    source: RegisterLayout = register_layout(op.source)
    bases, held = list(source.registers), thread.registers(op.source)
    for lane_bit, (old, new) in enumerate(zip(source.lanes, register_layout(op.result).lanes, strict=True)):
        if old != new:
            bases.remove(new)
            low, high, upper = held.take(span(bases)), held.take(span(bases, new)), _lane_has(thread, lane_bit)
            received = _exchange(where(upper, low, high), lane_bit)
            bases.append(old)
            held = Registers.of(span(bases), join([where(upper, received, low), where(upper, high, received)]))
    return held
