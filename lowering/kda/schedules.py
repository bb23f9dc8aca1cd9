"""Tile sizes, instructions and ring depths of the KDA forward kernels."""

from dataclasses import dataclass, replace

from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, element_info
from trilith.dialect.targets import Target
from trilith.language.tiles import Multiplier
from trilith.lowering.choices import because, tunable
from trilith.lowering.host import Workgroup
from trilith.lowering.products import WARP_ROWS, padded, rows_are_aligned, warp_multiplier

_SMALL_SHARED_BYTES = 64 * 1024


@dataclass(frozen=True)
class PrepareSchedule:
    workgroup: Workgroup  # four warps, which share the rows of a chunk
    multiply: Multiplier
    block_multiply: Multiplier  # for one warp, on its own tokens
    run_multiply: Multiplier  # likewise, where the same rows are on both sides
    channels: int  # of the key width, at a time
    scores_in_shared: bool = False  # whether their sum over tiles of up to 64 channels is kept out of registers
    holds_operands: bool = False  # whether the products take them in registers, which leaves none for old addresses
    in_blocks: bool = False  # whether each warp works on its own 16 tokens where it can, and not on the whole chunk
    scans_beside: int = 0  # if not 0, the scan shares the launch, on so many heads at once until all is prepared


@dataclass(frozen=True)
class ScanSchedule:
    workgroup: Workgroup
    multiply: Multiplier
    channels: int  # of the key width, in one part of the state
    depth: int  # of the rings; with 0, each tile is copied when it is needed
    serial: bool = False  # whether a product ends before the next one's tile is loaded, which would take registers
    overlapping: bool = False  # whether a product runs on beside the next, and beside other work
    shares_rings: bool = False  # whether, beside an inverse, the remainder follows the scores through their ring

    def overlaps_at(self, key_width: int) -> bool:
        """Each operand has one tile open at a time, so the state must be one part."""
        return self.overlapping and key_width <= self.channels

    @property
    def values(self) -> int:
        """How much of the value width a workgroup takes."""
        return self.workgroup.warps // self.multiply.column_warps * WARP_ROWS


@dataclass(frozen=True)
class RecurrentSchedule:
    workgroup: Workgroup
    values: int  # of the value width, in one workgroup


@dataclass(frozen=True)
class WholeHeadSchedule:
    workgroup: Workgroup
    registers: int  # of a thread, for the state
    run: int  # channels in one part of a V-first state, which are few so that few lanes share in their sum

    def part(self, target: Target, key_width: int, value_width: int, state_v_first: bool) -> tuple[int, int]:
        """The channels and the values in one part of the state. Of a K-first part, a thread holds four numbers."""
        threads, channels = self.workgroup.warps * target.lanes, next_power_of_two(key_width)
        values = min(next_power_of_two(value_width), threads * self.registers // channels)
        return min(channels, self.run if state_v_first else max(4 * threads // values, 1)), values


def _multiplier(target: Target, element: ir.Type) -> Multiplier:
    if target.warpgroup_mma and element_info(element).native_mma:
        return Multiplier(target.warpgroup_mma)
    return warp_multiplier(target, element)


def _channels(target: Target, element: ir.Type, key_width: int) -> int:
    most = 32 if element_bytes(element) > 2 else 64 if target.shared_bytes <= _SMALL_SHARED_BYTES else 128
    return min(padded(key_width, target), most)


def crowds_registers(key_width: int) -> bool:
    """Whether the state takes half of a scan's registers."""
    return key_width > 128


@tunable
def for_prepare(target: Target, element: ir.Type, key_width: int, has_head_gate: bool = False) -> PrepareSchedule:
    multiply, channels = _multiplier(target, element), _channels(target, element, key_width)
    multipliers = multiply, Multiplier(target.warp_mma), Multiplier(target.short_mma or target.warp_mma)
    holds = not multiply.method.asynchronous
    if key_width <= channels:
        because("A head fits one tile of channels. Four warps share the rows of a chunk.")
        in_blocks = not holds and not has_head_gate
        return PrepareSchedule(
            Workgroup(4, resident=2 if holds else 3), *multipliers, channels, holds_operands=holds, in_blocks=in_blocks
        )
    because("A head needs several tiles of channels, which are small since their sums take registers too.")
    channels = max(channels // 2, 32)
    return PrepareSchedule(
        Workgroup(4, resident=2), *multipliers, channels, channels > 32 and target.lanes == 32, holds
    )


@tunable
def for_scan(target: Target, element: ir.Type, key_width: int, value_width: int, beside: bool = False) -> ScanSchedule:
    multiply, channels = _multiplier(target, element), _channels(target, element, key_width)
    is_crowded, is_aligned = crowds_registers(key_width), rows_are_aligned(element, key_width, value_width)
    if is_crowded:
        because("A large state leaves few registers for what passes through it, so its parts are small.")
    if multiply.method.asynchronous and is_aligned:
        because("One warpgroup holds the state, while a producer fetches the next chunks into rings.")
        workgroup = Workgroup(4, producer_registers=24)
        if is_crowded:
            return ScanSchedule(workgroup, multiply, 32, 3)
        if beside:
            because("Beside `kda_prepare` a second one holds more values, so that fewer multiprocessors scan.")
        return ScanSchedule(
            replace(workgroup, warps=8) if beside else workgroup, multiply, channels, 2, overlapping=True
        )
    # Those that share a head's values all read the same keys and queries, so one L2 cache should serve them.
    workgroup = Workgroup(4, neighbours=-(-value_width // (4 * WARP_ROWS)))
    if is_crowded or not (is_aligned and element_info(element).native_mma):
        return _general_scan(target, workgroup, multiply, channels)
    if target.transport == "registers":
        because("This chip has no asynchronous copies, so each tile is fetched when it is needed.")
        return ScanSchedule(workgroup, multiply, min(channels, 64), 0)
    because("The warps that hold the state also start the next chunk's copies, into rings of one slot.")
    return ScanSchedule(workgroup, multiply, channels, 1, serial=target.lanes == 32)


def _general_scan(target: Target, workgroup: Workgroup, multiply: Multiplier, channels: int) -> ScanSchedule:
    because("Wide, unaligned or f32 heads get no rings, which leaves registers for any state.")
    if multiply.instruction in ("wgmma", "fma"):
        return ScanSchedule(workgroup, multiply, min(channels, 32), 0, serial=multiply.instruction == "fma")
    if target.lanes == 32:  # Twice the warps each hold half of the state, and exchange their left operands.
        workgroup, multiply = replace(workgroup, warps=8), replace(multiply, column_warps=2)
    return ScanSchedule(workgroup, multiply, min(channels, 64), 0, serial=True)


@tunable
def for_recurrent(key_width: int, value_width: int) -> RecurrentSchedule:
    because("One warp holds a slice of the state. Sixteen values are 64 bytes of a K-first state's row.")
    return RecurrentSchedule(Workgroup(1), min(next_power_of_two(value_width), 16 if key_width <= 128 else 8))


@tunable
def for_whole_heads(target: Target) -> WholeHeadSchedule:
    because("A workgroup owns whole heads, for the kernels fused with it. While one computes, another moves its state.")
    return WholeHeadSchedule(Workgroup(256 // target.lanes, resident=2), registers=64, run=32)
