"""wgmma. A product is computed at once, but its registers and operands count as in use until the wait."""

import numpy as np

from trilith._emulator.descriptors import DEPTH, locate_operand
from trilith._emulator.footprints import SHARED_START
from trilith._emulator.fragments import sixteen_rows
from trilith._emulator.hazards import HazardError
from trilith._emulator.lockstep import LockstepGroup, Rules, Step
from trilith._emulator.ops.arithmetic import apply
from trilith._emulator.program import Node
from trilith._emulator.thread_sets import GROUP_WARPS, ThreadSet
from trilith._emulator.values import (
    DTYPES,
    FENCED,
    UNMARKED,
    Array,
    Marked,
    agreed,
    as_marked,
    compact,
    matrix_product,
    some,
    spread,
    widen,
)

RULES = Rules()

_WARP_ROWS = 16


def settled(group: LockstepGroup, value: Array | Marked) -> Array:
    """The registers, for an op that may not touch them while a wgmma is writing them."""
    if not isinstance(value, Marked):
        return value
    if some(value.marks > 0):
        product = group.batch.clocks.sites[value.marks.max()]
        raise HazardError("registers", f"uses a result of {product} that no warpgroup_wait has handed back complete")
    return value.data


def _require_fenced(group: LockstepGroup, value: Marked, what: str) -> None:
    if (value.marks != FENCED).any():
        settled(group, value)
        raise HazardError("missing-fence", f"reads {what} from registers that have passed through no warpgroup_fence")


def _check_accumulator(group: LockstepGroup, accumulator: Marked, is_read: bool) -> None:
    """Only a product that goes on from another of the same shape needs no fence."""
    products, marks = group.batch.products, accumulator.marks
    if (marks == marks[0]).all() and all(products.widths.get(time) == len(marks) for time in set(marks[0].tolist())):
        return
    if is_read:
        _require_fenced(group, accumulator, "its accumulator")
    if not products.fenced[group.thread_set.warps].all():
        raise HazardError("missing-fence", "starts a product with no warpgroup_fence since the last warpgroup_commit")


def _agreed_in(thread_set: ThreadSet, value: Array, positions: slice, what: str) -> int:
    number = agreed(value if len(value) == 1 else value[positions])
    if number is None:
        raise HazardError("divergence", f"needs the same {what} in {thread_set}")
    return number


@RULES.runs("simt.shared_address")
def _shared_address(node: Node) -> Step:
    return apply(node, lambda offset: offset + SHARED_START)


@RULES.runs("simt.warpgroup_mma")
def _wgmma(node: Node) -> Step:
    (a, b, c, accumulate), (result,), width = node.operands, node.results, node.result_types[0].count
    dtype, a_in_registers = DTYPES[node.attributes["element"]], bool(node.operand_types[0].shape)
    transpose_a, transpose_b = node.attributes["transpose_a"], node.attributes["transpose_b"]

    def read(
        group: LockstepGroup, thread_set: ThreadSet, descriptor: int, extent: int, is_transposed: bool, now: int
    ) -> Array:
        shared = group.batch.shared
        elements, granules = locate_operand(shared.geometry, descriptor, extent, is_transposed)
        shared.read_for_product(thread_set, granules, now)
        return widen(shared.bytes.view(dtype).take(elements))

    def multiply(group: LockstepGroup, positions: slice, now: int) -> Array:
        """One warpgroup's product, as a matrix for each warp."""
        registers, thread_set = group.registers, group.thread_set.part(positions)
        _agreed_in(thread_set, registers[accumulate], positions, "accumulate flag")
        if a_in_registers:
            fragments = spread(registers[a].data, group.thread_set.size)[:, positions]
            left = sixteen_rows(DEPTH).to_matrices(widen(fragments))
        else:
            descriptor = _agreed_in(thread_set, registers[a], positions, "descriptor")
            whole = read(group, thread_set, descriptor, GROUP_WARPS * _WARP_ROWS, transpose_a, now)
            left = whole.reshape(GROUP_WARPS, _WARP_ROWS, DEPTH)[thread_set.warps % GROUP_WARPS]
        right = read(
            group,
            thread_set,
            _agreed_in(thread_set, registers[b], positions, "descriptor"),
            2 * width,
            transpose_b,
            now,
        )
        return matrix_product(left, right.T)

    def step(group: LockstepGroup) -> None:
        group.require_whole_warpgroups()
        registers, thread_set = group.registers, group.thread_set
        accumulator, adds = as_marked(registers[c]), registers[accumulate]
        if a_in_registers:
            _require_fenced(group, as_marked(registers[a]), "A")
        _check_accumulator(group, accumulator, bool(adds.any()))
        now, size = group.batch.products.start(thread_set, width, node.site), GROUP_WARPS * thread_set.lanes
        products = [multiply(group, slice(first, first + size), now) for first in range(0, thread_set.size, size)]
        total = sixteen_rows(2 * width).from_matrices(np.concatenate(products))
        if adds.any():
            total += accumulator.data if adds.all() else np.where(adds, accumulator.data, 0)
        registers[result] = Marked(total, np.full((width, 1), now))

    return step


@RULES.runs("simt.warpgroup_fence")
def _warpgroup_fence(node: Node) -> Step:
    def step(group: LockstepGroup) -> None:
        group.require_whole_warpgroups()
        group.batch.products.fenced[group.thread_set.warps] = True
        for source, result in zip(node.operands, node.results, strict=True):
            value = as_marked(group.registers[source])
            group.registers[result] = Marked(value.data, np.where(value.marks == UNMARKED, FENCED, value.marks))

    return step


@RULES.runs("simt.warpgroup_commit")
def _warpgroup_commit(node: Node) -> Step:
    def step(group: LockstepGroup) -> None:
        group.require_whole_warpgroups()
        group.batch.products.commit(group.thread_set)

    return step


@RULES.runs("simt.warpgroup_wait")
def _warpgroup_wait(node: Node) -> Step:
    pending = node.attributes["pending"]

    def step(group: LockstepGroup) -> None:
        group.require_whole_warpgroups()
        completed = compact(group.batch.products.wait(group.thread_set, pending))
        for source, result in zip(node.operands, node.results, strict=True):
            value = as_marked(group.registers[source])
            running = value.marks > completed
            group.registers[result] = Marked(value.data, running * value.marks) if running.any() else value.data

    return step
