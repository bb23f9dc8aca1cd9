"""Writes chosen layouts into a kernel's types, and gives each op its operands in the layouts that it needs."""

from trilith.dialect import tile
from trilith.dialect.definition import Value
from trilith.dialect.layout import Conversion, RegisterLayout, SharedLayout, classify
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, integer
from trilith.dialect.structure import emit, name_of, producer, users, walk
from trilith.dialect.tile.types import (
    RingType,
    SharedType,
    element_type,
    is_shared,
    is_tile,
    register_layout,
    shape_of,
    shared_contents,
    shared_layout,
    tile_type,
)
from trilith.language.arithmetic import Expr
from trilith.passes.base import PassError
from trilith.passes.rewriting import LOOP_BOUNDS, clone, is_control_flow, is_loop
from trilith.passes.tile.infer_layouts.propagation import Propagation, default_layout, is_elementwise


def apply_layouts(kernel: tile.Kernel, chosen: Propagation) -> None:
    ops = list(walk(kernel))
    for value, layout in chosen.layouts.items():
        value.set_type(tile_type(layout, element_type(value)))
    for op in ops:
        _lay_out_shared(op)
    supplier = _Supplier(chosen.free)
    for op in ops:
        if chosen.free.isdisjoint(op.results):
            with ir.InsertionPoint(op), op.location:
                supplier.serve(op)
    for op in reversed(list(walk(kernel))):
        rebuilt = isinstance(op, tile.Broadcast) or not chosen.free.isdisjoint(op.results)
        if rebuilt and not users(op.results[0]):
            op.operation.erase()


def _swizzled(value: Value) -> ir.Type:
    element = element_type(value)
    return shared_contents(SharedLayout.swizzled(shape_of(value), element_bytes(element)), element)


def _transposed(shared: Value) -> ir.Type:
    return SharedType.get(shared_contents(shared_layout(shared).transposed(), element_type(shared)))


def _lay_out_shared(op: ir.OpView) -> None:
    match op:
        case tile.Ring():
            op.result.set_type(RingType.get(_swizzled(op.result)))
        case tile.Alloc() | tile.Consume():
            op.result.set_type(SharedType.get(_swizzled(op.result)))
        case tile.Produce():
            op.slot.set_type(SharedType.get(_swizzled(op.slot)))
        case tile.Transpose() if is_shared(op.source):
            op.result.set_type(_transposed(op.source))
        case _ if is_control_flow(op) and not all(is_tile(value) or _is_scalar(value) for value in op.results):
            raise PassError(op, "can carry only scalars and register tiles")


def _is_scalar(value: Value) -> bool:
    return isinstance(value.type, ir.IntegerType | ir.FloatType)


def _staged(value: Value) -> Value:
    """A copy of a register tile in shared memory. A matrix store transposes it at no cost."""
    shared = tile.Alloc(tile.UNPLACED, SharedType.get(_swizzled(value))).result
    if isinstance(source := producer(value), tile.Transpose):
        tile.Store(source.source, tile.Transpose(shared, _transposed(shared)).result)
    else:
        tile.Store(value, shared)
    return shared


def _converted(value: Value, layout: RegisterLayout) -> Value:
    element = element_type(value)
    way = classify(register_layout(value), layout)
    if way == Conversion.RENAME:
        return value
    if element == integer(1):  # Predicates are neither shuffled nor stored.
        return Expr(_converted(Expr(value).to(integer(32)).value, layout)).to(element).value
    if way == Conversion.SHUFFLE:
        return tile.Convert(value, tile_type(layout, element)).result
    return tile.Load(_staged(value), tile_type(layout, element)).result


class _Supplier:
    def __init__(self, free: set[Value]) -> None:
        self._free = free
        self._rebuilt: dict[tuple[Value, RegisterLayout], Value] = {}

    def serve(self, op: ir.OpView) -> None:
        self._rebuilt.clear()  # What was built for another op may not be in scope here.
        match op:
            case tile.Mma():
                self._serve_product(op)
            case tile.Coalesce() | tile.Convert() | tile.Stripe():
                op.result.replace_all_uses_with(self._get(op.source, register_layout(op.result)))
                op.operation.erase()
            case tile.NarrowingOp():
                guess = register_layout(op.result).spread(shape_of(op.source))
                source = op.workable(guess if op.source in self._free else register_layout(op.source))
                self._supply(op, 0, source)
                self._deliver(op, op.narrowed(source))
            case tile.Concat():
                result = op.workable(register_layout(op.result))
                self._supply_all(op, result)
                self._deliver(op, result)
            case tile.Transpose() if is_tile(op.result):
                self._supply(op, 0, register_layout(op.result).transposed())
            case tile.IndexedOp():
                bound = [value for value in (*op.results, op.values, op.places) if value not in self._free]
                self._supply_all(op, register_layout(bound[0]) if bound else default_layout(op.values, op))
            case tile.Bound() if op.source in self._free:
                self._supply(op, 0, self._rows_within(op))
            case tile.StoreOp() | tile.ScheduleBarrier() if op.value in self._free:
                self._supply(op, 0, default_layout(op.value, op))
            case tile.Lookup() if is_tile(op.result):
                self._supply_all(op, register_layout(op.result))
            case _ if isinstance(op, tile.Broadcast | tile.Gather) or is_elementwise(op):
                self._supply_all(op, register_layout(op.results[0]))
            case _ if is_loop(op):
                self._supply_carried(op, LOOP_BOUNDS, op)
            case _ if name_of(op) == "scf.yield":
                self._supply_carried(op, 0, op.operation.parent)

    def _rows_within(self, op: tile.Bound) -> RegisterLayout:
        """A formula is spread over the warps as the rows that it decides on are."""
        results = (result for user in users(op.result) for result in user.results if is_tile(result))
        alike = next((result for result in results if shape_of(result)[0] == shape_of(op.source)[0]), None)
        return default_layout(op.source, op) if alike is None else register_layout(alike).resized(shape_of(op.source))

    def _serve_product(self, op: tile.Mma) -> None:
        product = op.product
        flexible = not op.method.asynchronous and is_tile(op.a) and op.a not in self._free
        order = op.k_order() if flexible else None
        for number, (name, layout) in enumerate((("a", product.a(order)), ("b", product.b(order)))):
            operand = op.operands[number]
            if is_tile(operand) and op.needs_shared(name):
                own = default_layout(operand, op) if operand in self._free else register_layout(operand)
                op.operands[number] = _staged(self._get(operand, own))
            elif is_tile(operand):
                self._supply(op, number, layout.canonical())
        if op.accumulator is not None:
            self._supply(op, 2, product.c().canonical())

    def _supply(self, op: ir.OpView, number: int, layout: RegisterLayout) -> None:
        op.operands[number] = self._get(op.operands[number], layout)

    def _supply_all(self, op: ir.OpView, layout: RegisterLayout) -> None:
        for number, operand in enumerate(op.operands):
            if is_tile(operand):
                self._supply(op, number, layout.resized(shape_of(operand)))

    def _supply_carried(self, op: ir.OpView, first: int, holder: ir.OpView) -> None:
        for number, result in enumerate(holder.results):
            if is_tile(result):
                self._supply(op, first + number, register_layout(result))

    def _deliver(self, op: tile.NarrowingOp | tile.Concat, natural: RegisterLayout) -> None:
        """Lets `op` give its result as it can, and converts that to the layout which its users were promised."""
        promised = register_layout(op.result)
        if natural != promised:
            copy = clone(op, {})
            copy.result.set_type(tile_type(natural, element_type(op.result)))
            op.result.replace_all_uses_with(_converted(copy.result, promised))
            op.operation.erase()

    def _get(self, value: Value, layout: RegisterLayout) -> Value:
        source = producer(value)
        if value not in self._free and (register_layout(value) == layout or not isinstance(source, tile.Broadcast)):
            return _converted(value, layout)
        if (value, layout) not in self._rebuilt:
            self._rebuilt[value, layout] = self._rebuild(value, layout)
        return self._rebuilt[value, layout]

    def _rebuild(self, value: Value, layout: RegisterLayout) -> Value:
        source, wanted = producer(value), tile_type(layout, element_type(value))
        if name_of(source) == "arith.constant":
            return tile.Splat(_splat_of(source), wanted).result
        parts = {part: self._get(part, layout.resized(shape_of(part))) for part in source.operands if is_tile(part)}
        rebuilt = clone(source, parts).results[0]
        rebuilt.set_type(wanted)
        return rebuilt


def _splat_of(constant: ir.OpView) -> Value:
    elements = constant.attributes["value"]
    return emit("arith.constant", [], [element_type(constant.results[0])], value=elements.get_splat_value()).result
