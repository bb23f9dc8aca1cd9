"""Bank conflicts, from the addresses in a simt kernel and the emulator's model of the banks.

A value that is the same in all threads, such as a ring's slot, moves every lane alike, and so is taken to be zero.
So is one that comes out of a tile, which leaves out any conflict that depends on the data.
"""

import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trilith._emulator.banks import count_conflicts
from trilith._emulator.footprints import CHUNK
from trilith._emulator.fragments import transfer_fragment
from trilith._emulator.program import Node, Program
from trilith._emulator.reading import read_programs
from trilith._emulator.values import Array

_COMPARISONS = (operator.eq, operator.ne, *(operator.lt, operator.le, operator.gt, operator.ge) * 2)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "simt.uniform": operator.pos,
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.select": np.where,
    **dict.fromkeys(("arith.shrsi", "arith.shrui"), operator.rshift),
    **dict.fromkeys(("arith.divsi", "arith.divui"), lambda a, b: a // np.maximum(b, 1)),
    **dict.fromkeys(("arith.remsi", "arith.remui"), lambda a, b: a % np.maximum(b, 1)),
    **dict.fromkeys(("arith.extui", "arith.extsi", "arith.trunci"), operator.pos),
}


class Conflict(NamedTuple):
    place: str  # in the kernel's body
    op: str
    passes: int  # beyond the fewest, in the worst warp
    in_loop: bool


class Banks(NamedTuple):
    accesses: int  # instructions that give each lane an address. TMA and warpgroup products do not.
    conflicts: list[Conflict]


def banks_by_kernel(simt_ir: str) -> dict[str, Banks]:
    return {program.name: _banks(program) for program in read_programs(simt_ir)}


def _banks(program: Program) -> Banks:
    nodes, threads, lanes = list(program.body.walk()), np.arange(program.threads), program.target.lanes
    makers = {slot: node for node in nodes for slot in node.results}
    looped = {id(each) for node in nodes if node.name == "scf.for" for each in node.regions[0].walk()}

    @functools.cache
    def value(slot: int) -> Array:
        node, constant = makers.get(slot), program.registers[slot]
        found: Any = 0 if constant is None else constant
        if node and node.name == "simt.thread_id":
            found = threads
        elif node and node.name == "arith.cmpi":
            found = _COMPARISONS[node.attributes["predicate"]](*map(value, node.operands))
        elif node and node.name in _ARITHMETIC:
            found = _ARITHMETIC[node.name](*map(value, node.operands))
        return np.broadcast_to(found, threads.shape).astype(np.int64)

    accesses, conflicts = 0, []
    for node in nodes:
        if access := _access(node, value, threads % lanes):
            accesses += 1
            addresses, active, size, writes = access
            warps = (threads[active & (threads // lanes == warp)] for warp in range(len(threads) // lanes))
            counts = (
                count_conflicts(each, addresses[each] % 2**32, size, lanes, writes) for each in warps if len(each)
            )
            if passes := max(counts, default=0):
                place = f"{Path(node.site.filename).name}:{node.site.line}"
                conflicts.append(Conflict(place, node.name.removeprefix("simt."), passes, id(node) in looped))
    return Banks(accesses, conflicts)


def _access(node: Node, value: Callable[[int], Array], lane: Array) -> tuple[Array, Array, int, bool] | None:
    """Each thread's address and whether it counts, the bytes at each, and whether they are written."""
    match node.name:
        case "simt.shared_load":
            return value(node.operands[0]), lane >= 0, node.result_types[0].bytes, False
        case "simt.shared_store":
            return value(node.operands[1]), value(node.operands[2]) != 0, node.operand_types[0].bytes, True
        case "simt.async_copy":
            return value(node.operands[0]), lane >= 0, CHUNK, True
        case "simt.matrix_load" | "simt.matrix_store":
            fragment = transfer_fragment(node.attributes["instruction"])
            return value(node.operands[-1]), lane < fragment.rows, 2 * fragment.columns, not node.results
    return None
