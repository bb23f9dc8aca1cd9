"""One warp's matrix instructions: products, loads and stores."""

import numpy as np

from trilith._emulator.footprints import Footprint
from trilith._emulator.fragments import MMA_FRAGMENTS, Fragment, transfer_fragment
from trilith._emulator.ops.memory import touch
from trilith._emulator.program import Node
from trilith._emulator.strands import Rules, Step, Strand
from trilith._emulator.values import Array, widen

RULES = Rules()


def _as_tf32(value: Array) -> Array:
    return (value.view(np.int32) & -1 << 13).view(np.float32)


@RULES.runs("simt.mma")
def _mma(node: Node) -> Step:
    (a, b, c), (result,) = node.operands, node.results
    left, right, total = MMA_FRAGMENTS[node.attributes["instruction"]]
    read = _as_tf32 if node.attributes["instruction"].endswith("_tf32") else widen

    def step(strand: Strand) -> None:
        strand.team.require_whole_warps()
        product = left.to_matrices(read(strand.each(a))) @ right.to_matrices(read(strand.each(b)))
        strand.registers[result] = total.from_matrices(product) + strand.registers[c]

    return step


def _rows(strand: Strand, address: int, fragment: Fragment, *, writes: bool) -> Footprint:
    """The first lanes of each warp give an address apiece, and the others' are ignored."""
    team, addresses = strand.team, strand.each(address)
    team.require_whole_warps()
    if fragment.rows < team.lanes:
        giving = team.threads % team.lanes < fragment.rows
        team, addresses = team.part(giving), addresses[giving]
    return touch(strand, team, addresses, 2 * fragment.columns, writes=writes, collective=True)


@RULES.runs("simt.matrix_load")
def _matrix_load(node: Node) -> Step:
    (address,), (result,), dtype = node.operands, node.results, node.result_types[0].dtype
    fragment = transfer_fragment(node.attributes["instruction"])

    def step(strand: Strand) -> None:
        rows = strand.batch.shared.load(_rows(strand, address, fragment, writes=False), node.site)
        strand.registers[result] = fragment.from_matrices(rows.view(dtype).reshape(-1, fragment.rows, fragment.columns))

    return step


@RULES.runs("simt.matrix_store")
def _matrix_store(node: Node) -> Step:
    value, address = node.operands
    fragment = transfer_fragment(node.attributes["instruction"])

    def step(strand: Strand) -> None:
        target = _rows(strand, address, fragment, writes=True)
        rows = fragment.to_matrices(strand.each(value)).reshape(-1, fragment.columns).view(np.uint8)
        strand.batch.shared.store(target, rows, node.site)

    return step
