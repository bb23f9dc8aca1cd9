"""A kernel as plain data, free of MLIR. Each value is a slot: its index in a list of registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trilith._emulator.hazards import Site
from trilith._emulator.values import Type
from trilith.dialect.targets import Target


@dataclass
class Node:
    """One op."""

    name: str
    operands: list[int]
    operand_types: list[Type]
    results: list[int]
    result_types: list[Type]
    attributes: dict[str, Any]
    regions: list["Region"]
    site: Site


@dataclass
class Region:
    arguments: list[int]
    nodes: list[Node]
    yielded: list[int]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def captured(self) -> list[int]:
        """The slots that it reads and that are set outside it."""
        regions = [self, *(region for node in self.walk() for region in node.regions)]
        used = {slot for node in self.walk() for slot in node.operands}
        defined = {slot for node in self.walk() for slot in node.results}
        for region in regions:
            used.update(region.yielded)
            defined.update(region.arguments)
        return sorted(used - defined)


@dataclass
class Program:
    name: str
    target: Target
    threads: int
    shared_bytes: int
    resident: int
    argument_types: list[Type]
    body: Region
    registers: list[Any]  # as a thread starts: the constants, and None elsewhere

    def new_slot(self) -> int:
        self.registers.append(None)
        return len(self.registers) - 1
