"""wgmma. A product is computed at once, but its registers and operands count as in use until the wait."""

import numpy as np

from trilith._emulator.descriptors import DEPTH, locate_operand
from trilith._emulator.footprints import SHARED_START
from trilith._emulator.fragments import sixteen_rows
from trilith._emulator.hazards import HazardError
from trilith._emulator.ops.arithmetic import apply
from trilith._emulator.program import Node
from trilith._emulator.strands import Rules, Step, Strand
from trilith._emulator.teams import GROUP_WARPS, Team
from trilith._emulator.values import (
    DTYPES,
    FENCED,
    UNMARKED,
    Array,
    Marked,
    agreed,
    as_marked,
    compact,
    some,
    spread,
    widen,
)

RULES = Rules()

_WARP_ROWS = 16


def settled(strand: Strand, value: Array | Marked) -> Array:
    """The registers, for an op that may not touch them while a wgmma is writing them."""
    if not isinstance(value, Marked):
        return value
    if some(value.marks > 0):
        product = strand.batch.clocks.sites[value.marks.max()]
        raise HazardError("registers", f"uses a result of {product} that no wgmma_wait has handed back complete")
    return value.data


def _require_fenced(strand: Strand, value: Marked, what: str) -> None:
    if (value.marks != FENCED).any():
        settled(strand, value)
        raise HazardError("missing-fence", f"reads {what} from registers that have not passed through a wgmma_fence")


def _check_accumulator(strand: Strand, accumulator: Marked, is_read: bool) -> None:
    """Only a product that goes on from another of the same shape needs no fence."""
    products, marks = strand.batch.products, accumulator.marks
    if (marks == marks[0]).all() and all(products.widths.get(time) == len(marks) for time in set(marks[0].tolist())):
        return
    if is_read:
        _require_fenced(strand, accumulator, "its accumulator")
    if not products.fenced[strand.team.warps].all():
        raise HazardError("missing-fence", "starts a product with no wgmma_fence since the last wgmma_commit")


def _agreed_in(team: Team, value: Array, positions: slice, what: str) -> int:
    number = agreed(value if len(value) == 1 else value[positions])
    if number is None:
        raise HazardError("divergence", f"needs the same {what} in {team}")
    return number


@RULES.runs("simt.shared_address")
def _shared_address(node: Node) -> Step:
    return apply(node, lambda offset: offset + SHARED_START)


@RULES.runs("simt.wgmma")
def _wgmma(node: Node) -> Step:
    (a, b, c, accumulate), (result,), width = node.operands, node.results, node.result_types[0].count
    dtype, a_in_registers = DTYPES[node.attributes["element"]], bool(node.operand_types[0].shape)
    transpose_a, transpose_b = node.attributes["transpose_a"], node.attributes["transpose_b"]

    def read(strand: Strand, team: Team, descriptor: int, extent: int, is_transposed: bool, now: int) -> Array:
        shared = strand.batch.shared
        elements, granules = locate_operand(shared.geometry, descriptor, extent, is_transposed)
        shared.read_for_product(team, granules, now)
        return widen(shared.bytes.view(dtype).take(elements))

    def multiply(strand: Strand, positions: slice, now: int) -> Array:
        """One warpgroup's product, as a matrix for each warp."""
        registers, team = strand.registers, strand.team.part(positions)
        _agreed_in(team, registers[accumulate], positions, "accumulate flag")
        if a_in_registers:
            fragments = spread(registers[a].data, strand.team.size)[:, positions]
            left = sixteen_rows(DEPTH).to_matrices(widen(fragments))
        else:
            descriptor = _agreed_in(team, registers[a], positions, "descriptor")
            whole = read(strand, team, descriptor, GROUP_WARPS * _WARP_ROWS, transpose_a, now)
            left = whole.reshape(GROUP_WARPS, _WARP_ROWS, DEPTH)[team.warps % GROUP_WARPS]
        right = read(strand, team, _agreed_in(team, registers[b], positions, "descriptor"), 2 * width, transpose_b, now)
        product: Array = left @ right.T
        return product

    def step(strand: Strand) -> None:
        strand.require_whole_groups()
        registers, team = strand.registers, strand.team
        accumulator, adds = as_marked(registers[c]), registers[accumulate]
        if a_in_registers:
            _require_fenced(strand, as_marked(registers[a]), "A")
        _check_accumulator(strand, accumulator, bool(adds.any()))
        now, size = strand.batch.products.start(team, width, node.site), GROUP_WARPS * team.lanes
        products = [multiply(strand, slice(first, first + size), now) for first in range(0, team.size, size)]
        total = sixteen_rows(2 * width).from_matrices(np.concatenate(products))
        if adds.any():
            total += accumulator.data if adds.all() else np.where(adds, accumulator.data, 0)
        registers[result] = Marked(total, np.full((width, 1), now))

    return step


@RULES.runs("simt.wgmma_fence")
def _wgmma_fence(node: Node) -> Step:
    def step(strand: Strand) -> None:
        strand.require_whole_groups()
        strand.batch.products.fenced[strand.team.warps] = True
        for source, result in zip(node.operands, node.results, strict=True):
            value = as_marked(strand.registers[source])
            strand.registers[result] = Marked(value.data, np.where(value.marks == UNMARKED, FENCED, value.marks))

    return step


@RULES.runs("simt.wgmma_commit")
def _wgmma_commit(node: Node) -> Step:
    def step(strand: Strand) -> None:
        strand.require_whole_groups()
        strand.batch.products.commit(strand.team)

    return step


@RULES.runs("simt.wgmma_wait")
def _wgmma_wait(node: Node) -> Step:
    pending = node.attributes["pending"]

    def step(strand: Strand) -> None:
        strand.require_whole_groups()
        completed = compact(strand.batch.products.wait(strand.team, pending))
        for source, result in zip(node.operands, node.results, strict=True):
            value = as_marked(strand.registers[source])
            running = value.marks > completed
            strand.registers[result] = Marked(value.data, running * value.marks) if running.any() else value.data

    return step
