"""Fits the swizzle of each shared tile to its accesses. A tile keeps that of TMA if it has no conflicts there."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from trilith.dialect import tile
from trilith.dialect.definition import Value, effects_of
from trilith.dialect.layout import RegisterLayout, SharedLayout
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.layout.shared import BANK_BYTES, Contenders
from trilith.dialect.layout.swizzle_search import search_swizzle
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import producer, target_of, walk
from trilith.dialect.targets import Target
from trilith.dialect.tile.memory import CopyOp
from trilith.dialect.tile.types import SharedType, element_type, is_shared, shape_of, shared_contents, shared_layout
from trilith.passes.tile.shared_memory import Move, moves_of


@dataclass
class _Storage:
    """A tile of shared memory, or the slots of one shape of a ring."""

    views: dict[Value, bool] = field(default_factory=dict)  # each with whether it is transposed
    moves: list[Move] = field(default_factory=list)
    is_copied_to: bool = False
    is_fixed: bool = False  # by the async proxy, or as a box's list


def fit_swizzles(kernel: tile.Kernel) -> None:
    target = target_of(kernel)
    storages: dict[object, _Storage] = defaultdict(_Storage)
    for op in walk(kernel):
        for value in filter(is_shared, [op.slot] if isinstance(op, tile.Produce) else op.results):
            key, transposed = _source(value)
            storages[key].views[value] = transposed
        for move in moves_of(op) + _copy_moves(op, target):
            storages[_source(move.shared)[0]].moves.append(move)
        for operand in filter(is_shared, op.operands):
            storage = storages[_source(operand)[0]]
            storage.is_copied_to |= isinstance(op, CopyOp)
            storage.is_fixed |= isinstance(op, tile.View) or effects_of(op).async_proxy
    for key, storage in storages.items():
        is_ring = isinstance(key, tuple)  # TMA fills nothing else.
        if not storage.is_fixed and not (storage.is_copied_to and is_ring and target.transport == "tma"):
            _fit(storage, target)


def _source(shared: Value) -> tuple[object, bool]:
    """What identifies the storage behind a value, and whether the value is its transpose."""
    op = producer(shared) or shared.owner.owner
    if isinstance(op, tile.Transpose):
        key, transposed = _source(op.source)
        return key, not transposed
    return (shared if isinstance(op, tile.Alloc) else (op.operands[0], shape_of(shared))), False


def _copy_moves(op: ir.OpView, target: Target) -> list[Move]:
    """A copy may yet go through registers."""
    if not isinstance(op, tile.Copy):
        return []
    shape, width = shape_of(op.destination), element_bytes(element_type(op.destination))
    return [Move(op.destination, RegisterLayout.coalesced(shape, width, target.lanes, tile.warps_of(op)), True, ())]


def _fit(storage: _Storage, target: Target) -> None:
    first = next(iter(storage.views))
    element, plain = element_type(first), shared_layout(first)
    width = element_bytes(element)

    def survey(stored: SharedLayout, vector_bytes: int = VECTOR_BYTES) -> tuple[Counter[Contenders], int]:
        """How often each kind of access is made, and the widest piece that any of them moves."""
        counts, widest = Counter[Contenders](), max(width, BANK_BYTES)
        for move in storage.moves:
            access = move.plan(stored.transposed() if storage.views[move.shared] else stored, vector_bytes)
            counts[access.contenders(width, target.lanes, move.writes)] += move.layout.count >> len(access.group)
            widest = max(widest, access.lane_bytes)
        return counts, VECTOR_BYTES if storage.is_copied_to else widest

    def passes(stored: SharedLayout) -> int:
        return sum(count * (access.groups + access.conflicts()) for access, count in survey(stored)[0].items())

    if not any(access.conflicts() for access in survey(plain)[0]):
        return
    # Half vectors have the bandwidth of whole ones, and leave a swizzle twice as many places to choose from.
    surveys = (survey(plain, vector_bytes) for vector_bytes in (VECTOR_BYTES, VECTOR_BYTES // 2))
    fitted = min((plain, *(search_swizzle(plain, width, widest, counts) for counts, widest in surveys)), key=passes)
    for value, transposed in storage.views.items():
        value.set_type(SharedType.get(shared_contents(fitted.transposed() if transposed else fitted, element)))
