"""One warp's matrix instructions: products, loads and stores."""

import numpy as np

from trilith._emulator.footprints import Footprint
from trilith._emulator.fragments import MMA_FRAGMENTS, Fragment, transfer_fragment
from trilith._emulator.lockstep import LockstepGroup, Rules, Step
from trilith._emulator.ops.memory import touch
from trilith._emulator.program import Node
from trilith._emulator.values import Array, matrix_product, widen

RULES = Rules()


def _as_tf32(value: Array) -> Array:
    return (value.view(np.int32) & -1 << 13).view(np.float32)


@RULES.runs("simt.mma")
def _mma(node: Node) -> Step:
    (a, b, c), (result,) = node.operands, node.results
    left, right, total = MMA_FRAGMENTS[node.attributes["instruction"]]
    read = _as_tf32 if node.attributes["instruction"].endswith("_tf32") else widen

    def step(group: LockstepGroup) -> None:
        group.thread_set.require_whole_warps()
        product = matrix_product(left.to_matrices(read(group.each(a))), right.to_matrices(read(group.each(b))))
        group.registers[result] = total.from_matrices(product) + group.registers[c]

    return step


def _rows(group: LockstepGroup, address: int, fragment: Fragment, *, writes: bool) -> Footprint:
    """The first lanes of each warp give an address apiece, and the others' are ignored."""
    thread_set, addresses = group.thread_set, group.each(address)
    thread_set.require_whole_warps()
    if fragment.rows < thread_set.lanes:
        giving = thread_set.threads % thread_set.lanes < fragment.rows
        thread_set, addresses = thread_set.part(giving), addresses[giving]
    return touch(group, thread_set, addresses, 2 * fragment.columns, writes=writes, collective=True)


@RULES.runs("simt.matrix_load")
def _matrix_load(node: Node) -> Step:
    (address,), (result,), dtype = node.operands, node.results, node.result_types[0].dtype
    fragment = transfer_fragment(node.attributes["instruction"])

    def step(group: LockstepGroup) -> None:
        rows = group.batch.shared.load(_rows(group, address, fragment, writes=False), node.site)
        group.registers[result] = fragment.from_matrices(rows.view(dtype).reshape(-1, fragment.rows, fragment.columns))

    return step


@RULES.runs("simt.matrix_store")
def _matrix_store(node: Node) -> Step:
    value, address = node.operands
    fragment = transfer_fragment(node.attributes["instruction"])

    def step(group: LockstepGroup) -> None:
        target = _rows(group, address, fragment, writes=True)
        rows = fragment.to_matrices(group.each(value)).reshape(-1, fragment.columns).view(np.uint8)
        group.batch.shared.store(target, rows, node.site)

    return step
