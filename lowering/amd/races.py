"""Finds where final assembly touches a register that a load may not have filled yet.

The chip does not stall on such a register. It only counts the accesses in flight, and `s_waitcnt` waits until a counter
is at most a given number:

    counter    counts                                      which complete
    vmcnt      global accesses, direct-to-LDS loads too    in order
    lgkmcnt    LDS accesses                                in order
    lgkmcnt    scalar loads                                in any order
    both       flat accesses                               in any order

A forward dataflow keeps, for each register in flight, the fewest accesses that have followed its load on any path and
must complete after it. A wait that leaves no more than those in flight covers the load.
"""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, TypeAlias

from trilith.lowering.amd.assembly import basic_blocks

_OPERAND = re.compile(r"\b(?:[vsa](?:\d+\b|\[\d+:\d+\])|vcc\w*)")
_WAIT = re.compile(r"(vmcnt|lgkmcnt)\((\d+)\)")
_READS_VCC_UNNAMED = ("s_cbranch_vcc", "v_div_fmas")
_RETURNS = re.compile(r"\w+_load_(?!lds|.* lds\b)|\w+_atomic_.* sc0\b|ds_(read|swizzle|b?permute|\w+_rtn_)")


class _Queue(NamedTuple):
    counter: str
    in_order: bool


_GLOBAL, _LDS = _Queue("vmcnt", True), _Queue("lgkmcnt", True)
_QUEUES = {
    ("global_", "buffer_", "scratch_"): (_GLOBAL,),
    ("ds_",): (_LDS,),
    ("s_load_", "s_buffer_load_"): (_Queue("lgkmcnt", False),),
    ("flat_",): (_Queue("vmcnt", False), _Queue("lgkmcnt", False)),
}

_InFlight: TypeAlias = dict[_Queue, dict[str, int]]  # for each register, how many accesses complete after its load


class _Instruction(NamedTuple):
    text: str
    queues: tuple[_Queue, ...]
    loads: frozenset[str]  # the registers that it fills later
    touches: frozenset[str]  # those that it reads or writes at once
    waits: dict[str, int]


def find_races(assembly: str) -> list[str]:
    """For each load that no wait covers on some path, the first instruction to read or overwrite its destination."""
    blocks = basic_blocks(assembly)
    bodies = [list(map(_decode, block.instructions)) for block in blocks]
    entries: dict[int, _InFlight] = {0: {}}
    races, stale = {}, {0}
    while stale:
        stale.remove(number := min(stale))
        in_flight = {queue: dict(registers) for queue, registers in entries[number].items()}
        races[number] = list(_run(bodies[number], in_flight))
        for successor in blocks[number].successors:
            joined = _join(entries.get(successor, {}), in_flight)
            if joined != entries.get(successor):
                entries[successor] = joined
                stale.add(successor)
    return [text for number in sorted(races) for text in races[number]]


def _run(body: list[_Instruction], in_flight: _InFlight) -> Iterator[str]:
    """Gives the races of a block, and leaves `in_flight` as it is at the block's end."""
    for text, queues, loads, touches, waits in body:
        racing = False
        for queue, registers in in_flight.items():
            follows = queue.in_order and queue in queues  # It lands after these loads, and so may overwrite them.
            early = {registers[name] for name in registers.keys() & (touches if follows else touches | loads)}
            if early or follows or queue.counter in waits:
                # A load that races counts as arrived from then on, so that it is reported once.
                left = waits.get(queue.counter, math.inf)
                kept = {name: later for name, later in registers.items() if later < left and later not in early}
                in_flight[queue] = {name: later + follows for name, later in kept.items()}
                racing |= bool(early)
        if racing:
            yield text
        for queue in queues:
            in_flight.setdefault(queue, {}).update(dict.fromkeys(loads, 0))


def _join(first: _InFlight, second: _InFlight) -> _InFlight:
    joined = {queue: dict(registers) for queue, registers in first.items()}
    for queue, registers in second.items():
        known = joined.setdefault(queue, {})
        known.update({name: min(later, known.get(name, later)) for name, later in registers.items()})
    return joined


def _decode(text: str) -> _Instruction:
    queues = next((queues for prefixes, queues in _QUEUES.items() if text.startswith(prefixes)), ())
    operands = _OPERAND.findall(text) + ["vcc"] * text.startswith(_READS_VCC_UNNAMED)
    loads = _registers(operands.pop(0)) if queues and _RETURNS.match(text) else frozenset()
    waits = {counter: int(left) for counter, left in _WAIT.findall(text)} if text.startswith("s_waitcnt") else {}
    return _Instruction(text, queues, loads, frozenset().union(*map(_registers, operands)), waits)


@cache
def _registers(operand: str) -> frozenset[str]:
    if operand == "vcc":
        return frozenset({"vcc_lo", "vcc_hi"})
    if not operand.endswith("]"):
        return frozenset({operand})
    first, last = map(int, operand[2:-1].split(":"))
    return frozenset(f"{operand[0]}{number}" for number in range(first, last + 1))
