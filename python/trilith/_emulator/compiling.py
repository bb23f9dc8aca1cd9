"""From a program to blocks of closures, once for each kernel."""

from collections import Counter, defaultdict
from dataclasses import replace

from trilith._emulator.control import Block, branch, loop
from trilith._emulator.hazards import Site
from trilith._emulator.lockstep import LockstepGroup, Step
from trilith._emulator.mnemonics import instructions_of
from trilith._emulator.ops import RULES
from trilith._emulator.ops.renaming import RENAMINGS, rename
from trilith._emulator.ops.wgmma import settled
from trilith._emulator.program import Node, Program, Region

_MARKING_OPS = ("simt.warpgroup_mma", "simt.warpgroup_fence", "simt.warpgroup_wait")


def compile_program(program: Program) -> Block:
    return _Compiler(program).block(program.body, Site("simt.kernel", "<simt>", 0))


def _marked_slots(body: Region) -> set[int]:
    """The slots that may hold `Marked` registers. Only their users need to look."""
    flows: defaultdict[int, list[int]] = defaultdict(list)
    found: list[int] = []
    for node in body.walk():
        if node.name in _MARKING_OPS:
            found += node.results
        elif node.name in RENAMINGS:
            for operand in node.operands:
                flows[operand] += node.results
        for region in node.regions:
            for position, result in enumerate(node.results):
                flows[region.yielded[position]].append(result)
                if node.name == "scf.for":
                    carried = region.arguments[1 + position]
                    flows[region.yielded[position]].append(carried)
                    flows[node.operands[3 + position]] += [carried, result]
    marked = set()
    while found:
        marked.add(slot := found.pop())
        found += flows.pop(slot, [])
    return marked


def _settle(source: int, result: int) -> Step:
    def step(group: LockstepGroup) -> None:
        group.registers[result] = settled(group, group.registers[source])

    return step


class _Compiler:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._marked = _marked_slots(program.body)

    def block(self, region: Region, exit_: Site | None) -> Block:
        program = self._program
        captured = [slot for slot in region.captured if program.registers[slot] is None]
        instructions = Counter(name for node in region.nodes for name in instructions_of(node, program.target))
        block = Block(region, captured, [], instructions, exit_)
        for node in region.nodes:
            steps = self._steps(node, exit_ if node is region.nodes[-1] else None)
            block.steps += [(step, node.site) for step in steps]
        return block

    def _steps(self, node: Node, exit_: Site | None) -> list[Step]:
        if node.name in RENAMINGS:
            return [rename(node, node.results[0] in self._marked)]
        steps, operands = [], list(node.operands)
        for position, slot in enumerate(node.operands):
            if slot in self._marked and not self._passes_marks(node, position):
                operands[position] = self._program.new_slot()
                steps.append(_settle(slot, operands[position]))
        if steps:
            node = replace(node, operands=operands)
        if node.name == "scf.if":
            return [*steps, branch(node, [self.block(region, exit_) for region in node.regions])]
        if node.name == "scf.for":
            return [*steps, loop(node, [self.block(region, None) for region in node.regions])]
        return [*steps, RULES[node.name](node)]

    @staticmethod
    def _passes_marks(node: Node, position: int) -> bool:
        if node.name == "simt.warpgroup_mma":
            return bool(node.operand_types[position].shape)
        return node.name in _MARKING_OPS or (node.name == "scf.for" and position >= 3)
