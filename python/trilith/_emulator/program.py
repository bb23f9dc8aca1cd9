"""A kernel as plain data, free of MLIR. Each value is a slot: its index in a list of registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trilith._emulator.hazards import Site
from trilith._emulator.values import Type
from trilith.dialect.targets import Target


@dataclass(slots=True, eq=False)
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

    @cached_property
    def captured(self) -> set[int]:
        """The slots that it reads and that are set outside it."""
        used = {slot for node in self.nodes for slot in node.operands}
        used.update(self.yielded, *(region.captured for node in self.nodes for region in node.regions))
        return used.difference(self.arguments, *(node.results for node in self.nodes))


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
