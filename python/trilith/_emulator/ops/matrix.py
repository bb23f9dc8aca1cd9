"""One warp's matrix instructions: products, loads and stores."""

import numpy as np

from trilith._emulator.footprints import Footprint
from trilith._emulator.fragments import MMA_FRAGMENTS, Fragment, transfer_fragment
from trilith._emulator.ops.memory import touch
from trilith._emulator.program import Node
from trilith._emulator.strands import Rules, Step, Strand
from trilith._emulator.values import widen

RULES = Rules()


@RULES.runs("simt.mma")
def _mma(node: Node) -> Step:
    (a, b, c), (result,) = node.operands, node.results
    left, right, total = MMA_FRAGMENTS[node.attributes["instruction"]]

    def step(strand: Strand) -> None:
        strand.team.require_whole_warps()
        product = left.to_matrices(widen(strand.each(a))) @ right.to_matrices(widen(strand.each(b)))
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
