"""Matrix products that a warpgroup issues together."""

from trilith.dialect import simt, tile
from trilith.dialect.definition import Value
from trilith.dialect.layout import LinearMap, RegisterLayout, log2
from trilith.dialect.layout.shared import panel_columns
from trilith.dialect.scalars import integer
from trilith.dialect.structure import constant_of, producer
from trilith.dialect.tile.compute import storage_of
from trilith.dialect.tile.matrix import is_transposed
from trilith.dialect.tile.types import element_type, is_shared, register_layout, shape_of, shared_layout
from trilith.language.arithmetic import Expr, lift
from trilith.lowering.simt.registers import Registers, span
from trilith.lowering.simt.thread import Thread, evaluate
from trilith.passes.base import PassError

_ELEMENT_BYTES = 2
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_FRAGMENT_BITS = 3  # an A fragment has 8 elements


class _Descriptors:
    """The matrix descriptors of a swizzled tile. Their fields count units of 16 bytes."""

    def __init__(self, op: tile.Mma, shared: Value, k_axis: int, layout: RegisterLayout, thread: Thread) -> None:
        stored = shape_of(shared)[::-1] if is_transposed(shared) else shape_of(shared)
        panel = panel_columns(stored, _ELEMENT_BYTES) * _ELEMENT_BYTES
        if panel not in _SWIZZLE_MODES:
            raise PassError(op, f"needs rows of at least 16 elements in shared memory, found {stored[1]}")
        self.transposed = is_transposed(shared) == (k_axis == 1)
        self._offset_of = shared_layout(shared).offset_of
        group_bits = log2(tile.WARPGROUP)
        group = evaluate(self._offset_of.after(LinearMap(layout.warps[group_bits:])), thread.warp >> group_bits)
        offset = thread[shared] + group * _ELEMENT_BYTES
        if thread.zero is not None and _is_invariant(shared, op):
            offset += thread.zero
        start = Expr(simt.SharedAddress(offset.value, integer(32)).result)
        between_panels = stored[0] * panel // 16 if self.transposed else 1
        between_row_groups = 8 * panel // 16
        self._low = (start >> 4) + (between_panels << 16)
        high = between_row_groups << 32 | _SWIZZLE_MODES[panel] << 62
        self._high = high - (high >> 63 << 64)

    def at(self, index: int) -> Value:
        low = self._low + self._offset_of(index) * _ELEMENT_BYTES // 16
        return (low.to(integer(64)) | self._high).value


def _is_invariant(shared: Value, op: tile.Mma) -> bool:
    """Whether ptxas would hoist the tile's descriptors out of a role's or a team's loop, and hold them through it."""
    team, is_fixed = tile.team_of(op), isinstance(producer(storage_of(shared)), tile.Alloc)
    return is_fixed if team.producer_registers else isinstance(team, tile.Teams)


def _fence(thread: Thread, operands: list[Value]) -> dict[Value, Registers]:
    """The register operands, passed through a fence unless an earlier product is still writing them."""
    vectors = {value: thread[value] for value in operands if not is_shared(value)}
    written = [value for value in vectors if not isinstance(producer(value), tile.Mma)]
    fence = simt.WarpgroupFence([vectors[value].value for value in written], [vectors[value].type for value in written])
    vectors.update(zip(written, map(Expr, fence.fenced), strict=True))
    return {value: Registers.of(register_layout(value).indices(), vector) for value, vector in vectors.items()}


def warpgroup_product(op: tile.Mma, thread: Thread) -> Registers:
    product, layout = op.product, op.product.c()
    fragment_rows = product.instruction.m * product.n
    c_bases = [basis for basis in layout.registers if basis < fragment_rows]
    corners = span([basis for basis in layout.registers if basis >= fragment_rows])
    steps = range(0, product.k, product.instruction.k)
    b = _Descriptors(op, op.b, 0, product.b(), thread)
    a = _Descriptors(op, op.a, 1, product.a(), thread) if is_shared(op.a) else None

    # ptxas serialises products whose accumulators are copies of one zero.
    from_zero = op.accumulator is None or constant_of(thread[op.accumulator].value) == 0
    held = _fence(thread, [op.a] if from_zero else [op.a, op.accumulator])
    sums = Registers.of(layout.indices(), lift(0.0).broadcast([layout.count])) if from_zero else held[op.accumulator]

    for k in steps:
        accumulate = lift(k > 0 or not from_zero).value
        for corner in corners:
            start = corner // product.n * product.k + k
            left = a.at(start) if a else held[op.a].take(span(product.a().registers[:_FRAGMENT_BITS], start)).value
            c = sums.take(span(c_bases, corner))
            transposes = bool(a and a.transposed), b.transposed
            issued = simt.WarpgroupMma(
                left, b.at(k * product.n), c.value, accumulate, element_type(op.b), *transposes, c.type
            )
            sums.put(span(c_bases, corner), Expr(issued.result))
    simt.WarpgroupCommit()
    return sums


def wait_for_warpgroup(op: tile.Wait, thread: Thread) -> Expr:
    ops = list(op.operation.block.operations)
    since = ops[ops.index(producer(op.product)) + 1 : ops.index(op)]
    pending = sum(isinstance(each, tile.Mma) and each.method.asynchronous for each in since)
    product = thread[op.product]
    return Expr(simt.WarpgroupWait([product.value], pending, [product.type]).ready[0])
