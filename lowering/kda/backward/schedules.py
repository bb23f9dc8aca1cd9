"""Tile sizes, instructions and ring depths of the backward kernels. A depth of 0 copies a tile when it is wanted."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trilith.dialect import kda
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, element_info, scalar
from trilith.dialect.targets import Target
from trilith.language.tiles import Multiplier
from trilith.lowering.choices import because, tunable
from trilith.lowering.host import Workgroup
from trilith.lowering.kda import schedules as forward
from trilith.lowering.kda.schedules import ScanSchedule
from trilith.lowering.products import (
    WARP_ROWS,
    least_extent,
    rows_are_aligned,
    suits_warpgroups,
    warp_multiplier,
)

_TUNED_WIDTH = 128
_PRODUCER_REGISTERS = 24
_KB = 1024
_BY_VALUE = "states", "d_states", "updates", "d_output", "d_residuals"
_ELEMENTS_A_CHANNEL = 512  # of shared memory that a kernel without rings may take, at most


@dataclass(frozen=True)
class PairSchedule:
    multiply: Multiplier
    element: ir.Type  # of the products' operands
    channels: int  # taken at a time
    block: int  # tokens
    bounded: bool  # whether the gates, and the range of `element`, allow one reference for a whole run
    packs: bool = False  # whether a level's decays are rounded first, and so multiply two tokens at a time

    @property
    def warps(self) -> int:
        return self.channels // WARP_ROWS

    @property
    def shape(self) -> tuple[int, int]:
        return self.channels, self.block


@dataclass(frozen=True)
class IntraSchedule:
    name: str
    workgroup: Workgroup
    pairs: PairSchedule
    depths: Mapping[str, int] = field(default_factory=dict)  # by operand


@dataclass(frozen=True)
class InputsSchedule:
    workgroup: Workgroup
    pairs: PairSchedule
    multiply: Multiplier  # with a channel in each row of the result
    multiply_tokens: Multiplier  # with a token in each
    values: int  # columns taken at a time
    piece_type: ir.Type | None  # in which tensor cores can sum f32 numbers of any size, as two pieces each
    depths: Mapping[str, int] = field(default_factory=dict)  # by operand
    staging_bytes: int = 0  # for the gradients on their way out. With room, several blocks leave together.
    rounds_early: bool = False  # whether dq and dk are rounded before that, where their type has the range


def _ranged(target: Target, element: ir.Type) -> ir.Type | None:
    """The type of 16 bits with the range of f32, if the products on `element` could take that too."""
    return scalar("bf16") if element_info(element).native_mma and "bf16" in target.half_types else None


def _for_pairs(target: Target, element: ir.Type, key_width: int, safe_gate: bool) -> PairSchedule:
    because("Shared memory bounds the channels taken at a time, and registers the block of pairs.")
    room = next_power_of_two(target.shared_bytes // (element_bytes(element) * _ELEMENTS_A_CHANNEL))
    channels = min(max(next_power_of_two(key_width), 64), _TUNED_WIDTH if element_bytes(element) <= 2 else 64, room)
    bounded = safe_gate and str(element) == "bf16"
    return PairSchedule(warp_multiplier(target, element), element, channels, least_extent(target), bounded)


@tunable
def for_intra(target: Target, op: kda.IntraBackward) -> IntraSchedule:
    element, width = op.q.type.element_type, op.q.type.shape[3]
    # The gradients come as f32 of any size, so they need the range of bf16.
    pairs = _for_pairs(target, _ranged(target, element) or element, width, op.safe_gate)
    sums_are_f32 = not any(
        element_bytes(each.type) <= 2 for each in (op.g, op.d_scores, op.d_overlaps, op.dq, op.dk, op.dg)
    )
    shapes_suit = width == _TUNED_WIDTH and op.d_scores.type.shape[3] == kda.CHUNK
    if not (str(element) == "bf16" and op.safe_gate and shapes_suit and sums_are_f32):
        because("Only heads of 128 in bf16, with a safe gate and sums of f32, get rings.")
        return IntraSchedule("kda_intra_general", Workgroup(pairs.warps), pairs)

    because("A chunk moves 256 KB for little arithmetic, so all spare shared memory goes to the rings.")
    depths = {"g": 1}
    if target.shared_bytes >= 160 * _KB:
        depths |= dict.fromkeys(("q", "k"), 1)
    if target.warpgroup_mma:
        depths |= dict.fromkeys(("d_scores", "d_overlaps"), 1) | dict.fromkeys(("dq", "dk", "dg"), 3) | {"k": 2}
    workgroup = Workgroup(pairs.warps, _PRODUCER_REGISTERS * target.warp_roles, persistent=True)
    return IntraSchedule("kda_intra_persistent", workgroup, pairs, depths)


@tunable
def for_scan(target: Target, element: ir.Type, key_width: int, value_width: int) -> ScanSchedule:
    """The forward scan's, but tuned apart."""
    schedule = forward.for_scan(target, element, key_width, value_width)
    if not (schedule.depth and schedule.serial):
        return schedule
    because("This scan has the registers to load a product's tile while the one before runs.")
    because("Shared memory has no room for a fourth ring of pairs.")
    return replace(schedule, serial=False, shares_rings=True)


@tunable
def for_inputs(target: Target, op: kda.InputsBackward) -> InputsSchedule:
    element, key_width, value_width = op.q.type.element_type, op.q.type.shape[3], op.updates.type.shape[3]
    pairs = _for_pairs(target, element, key_width, op.has_safe_gate and not op.has_head_gate)
    pairs = replace(pairs, packs=element_info(element).native_mma and target.lanes == 32)
    gates_fit = op.has_head_gate or element_bytes(op.g.type) <= 2
    piece_type = _ranged(target, element)
    column_warps = max(pairs.channels // kda.CHUNK, 1)
    if suits_warpgroups(target, element, key_width, value_width) and key_width <= _TUNED_WIDTH:
        workgroup = Workgroup(pairs.warps, _PRODUCER_REGISTERS, persistent=True)
        products = Multiplier("wgmma"), Multiplier("wgmma", column_warps)
        because("What has the value width arrives while the pairs are worked through, and the rest in the products.")
        depths = dict.fromkeys(_BY_VALUE, 2) | dict.fromkeys("qk" if op.has_head_gate else "qkg", 1)
        depths |= {"v": 2 if gates_fit else 1}
        because("Gradients leave through the room that is left, which is most when no ring holds v or gates of f32.")
        staging_bytes = (48 if gates_fit and op.beta_form != "given" else 24) * _KB
        return InputsSchedule(workgroup, pairs, *products, 64, piece_type, depths, staging_bytes, rounds_early=True)
    products = pairs.multiply, Multiplier(pairs.multiply.instruction, column_warps)
    # Five tiles of this width pass through registers together, and fewer channels mean fewer threads to hold them.
    values = min(pairs.channels // 2, 64 if element_bytes(element) <= 2 else 32)
    is_direct = target.transport != "registers" and rows_are_aligned(element, key_width, value_width)
    if not (is_direct and element_info(element).native_mma and key_width <= pairs.channels):
        because("Rings need asynchronous copies of aligned 16-bit rows, and a head that fits one tile.")
        return InputsSchedule(Workgroup(pairs.warps), pairs, *products, values, piece_type)
    values = max(pairs.warps * target.lanes * VECTOR_BYTES // (kda.CHUNK * 2), 32)  # Each thread copies one vector.
    slot_bytes = 2 * values * (2 * pairs.channels + 4 * kda.CHUNK)
    if 2 * slot_bytes > target.shared_bytes * 4 // 5:
        because("Shared memory has no room for rings.")
        return InputsSchedule(Workgroup(pairs.warps), pairs, *products, values, piece_type)
    because("Of each ring's two slots, one fills while the other is multiplied.")
    by_key = "qkg" if gates_fit else "qk"  # Gates of f32 would not fit beside the others.
    depths = dict.fromkeys((*_BY_VALUE, "v"), 2) | dict.fromkeys(by_key, 1)
    return InputsSchedule(Workgroup(pairs.warps), pairs, *products, values, piece_type, depths)
