"""What the passes know about shared memory: which op owns the bytes behind a value, and how ops reach them."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

from trilith.dialect import tile
from trilith.dialect.definition import Op, Value
from trilith.dialect.layout import RegisterLayout, SharedAccess, SharedLayout, plan_access
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.layout.stepping import Operands, fragment_steps, outer_steps
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import producer, target_of, users
from trilith.dialect.tile.types import (
    BoxType,
    MbarriersType,
    RingType,
    SharedType,
    bytes_of,
    element_type,
    is_shared,
    register_layout,
    shape_of,
    shared_layout,
)
from trilith.passes.base import PassError

Owner: TypeAlias = tile.Alloc | tile.Ring | tile.Mbarriers

MBARRIER_BYTES = 8


def owner_of(value: Value) -> Owner | None:
    """None for a value that is not in shared memory."""
    if not isinstance(value.type, SharedType | RingType | MbarriersType):
        return None
    op = producer(value)
    if isinstance(op, tile.Slot | tile.Transpose):
        return owner_of(op.operands[0])
    if not isinstance(op, Owner):
        raise PassError(op or value.owner.owner, "gives shared memory that cannot be traced: run tile-pipeline first")
    return op


def footprint(owner: Owner) -> int:
    if isinstance(owner, tile.Mbarriers):
        return owner.depth * MBARRIER_BYTES
    return bytes_of(owner.result) * (owner.depth if isinstance(owner, tile.Ring) else 1)


def shared_operands(op: ir.OpView) -> list[Value]:
    """The shared memory that `op` reads or writes."""
    if not isinstance(op, Op):
        return []
    return [value for value in (*op.reads(), *op.writes()) if owner_of(value) is not None] + shared_lists(op)


def shared_lists(op: ir.OpView) -> list[Value]:
    """What `op` reads to find the rows of its box."""
    views = (tile.view_of(value) for value in op.operands if isinstance(value.type, BoxType))
    return [view.shared_list for view in views if view.shared_list is not None]


class Move(NamedTuple):
    """Between a shared tile, or a part of it, and registers."""

    shared: Value
    layout: RegisterLayout  # in the shape of the whole shared tile
    writes: bool
    instructions: tuple[str, ...]  # the matrix loads or stores that it may use

    def plan(self, stored: SharedLayout, vector_bytes: int = VECTOR_BYTES) -> SharedAccess:
        width = element_bytes(element_type(self.shared))
        return plan_access(self.layout, stored, width, self.instructions, vector_bytes)


def moves_of(op: ir.OpView) -> list[Move]:
    """What an op whose register tiles have layouts moves through its threads."""

    def read(shared: Value, layout: RegisterLayout) -> Move:
        return Move(shared, layout, False, target_of(op).matrix_loads)

    match op:
        case tile.Load() if is_shared(op.source):
            return [read(op.source, _in_order_of_use(op.result))]
        case tile.LoadPart():
            part, whole = register_layout(op.result), shape_of(op.source)
            inner = tuple(basis // part.shape[1] * whole[1] + basis % part.shape[1] for basis in part.registers)
            return [read(op.source, replace(part.resized(whole), registers=inner))]
        case tile.LoadStrided() | tile.StoreStrided() if is_shared(op.stride.whole):
            return [Move(op.stride.whole, op.stride.layout, isinstance(op, tile.StoreOp), ())]
        case tile.Store() if is_shared(op.destination):
            layout = _in_order_of_use(op.value)
            offered = target_of(op).matrix_stores if all(layout.threads.bases) else ()  # A matrix store has no mask.
            return [Move(op.destination, layout, True, offered)]
        case tile.Mma() if not op.method.asynchronous:
            layouts = _operand_layouts(op)
            return [read(each, layout) for each, layout in zip((op.a, op.b), layouts, strict=True) if is_shared(each)]
    return []


def _operand_layouts(op: tile.Mma) -> Operands:
    if op.instruction == "mma_f32":
        return fragment_steps(op.product, shared_layout(op.a), shared_layout(op.b))
    if op.instruction == "fma":
        return outer_steps(op.product)
    return op.product.a(op.k_order()), op.product.b(op.k_order())


def _in_order_of_use(value: Value) -> RegisterLayout:
    """A product and a matrix load or store both take runs of registers. In two orders, they would need copies."""
    for user in users(value):
        if isinstance(user, tile.Mma) and user.a == value and not user.method.takes_f32:
            return user.product.a(user.k_order())
        # ldmatrix fills whole registers, but CDNA's transposed read would leave halves of them to be permuted.
        if isinstance(user, tile.Mma) and user.b == value and not user.method.takes_f32 and target_of(user).lanes > 32:
            return user.product.b(user.k_order())
    return register_layout(value)
