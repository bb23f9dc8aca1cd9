"""The basic blocks of a kernel's final assembly."""

import re
from itertools import pairwise
from typing import NamedTuple

_LABEL = re.compile(r"\.LBB\w+")
_LABEL_OR_INSTRUCTION = re.compile(r"\.LBB\w+:|[a-z]\w+( |$)")
_JUMPS = ("s_branch", "s_cbranch", "s_setpc")
_NO_FALL_THROUGH = ("s_branch", "s_setpc", "s_endpgm")


class Block(NamedTuple):
    instructions: list[str]
    successors: list[int]  # the numbers of the blocks that may run next


def basic_blocks(assembly: str) -> list[Block]:
    """In their order in the text, so the entry comes first."""
    stripped = (line.partition(";")[0].strip() for line in assembly.partition(".Lfunc_end")[0].splitlines())
    bodies: list[list[str]] = [[]]
    labels = {}
    for before, line in pairwise(["", *filter(_LABEL_OR_INSTRUCTION.match, stripped)]):
        if line.endswith(":") or before.startswith((*_JUMPS, "s_endpgm")):
            bodies.append([])
        if line.endswith(":"):
            labels[line[:-1]] = len(bodies) - 1
        else:
            bodies[-1].append(line)

    blocks = [Block(body, []) for body in bodies]
    for number, (body, successors) in enumerate(blocks):
        last = body[-1] if body else ""
        if last.startswith(_JUMPS):  # A long jump names its label in the instructions that work out the address.
            successors.append(labels[_LABEL.findall("\n".join(body))[-1]])
        if number + 1 < len(blocks) and not last.startswith(_NO_FALL_THROUGH):
            successors.append(number + 1)
    return blocks
