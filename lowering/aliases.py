"""Which arguments of a kernel may be the same memory."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from trilith.dialect.mlir import ir
from trilith.dialect.plan import Launch, allocation_of
from trilith.dialect.structure import outer_ops_of

# By kernel, for each launch that passes one allocation twice: the first argument that has each argument's allocation.
Aliases: TypeAlias = Mapping[str, Sequence[Sequence[int]]]


def aliases_of(module: ir.Operation) -> Aliases:
    aliases: dict[str, list[list[int]]] = {}
    for launch in outer_ops_of(module, Launch):
        passed = [allocation_of(each) for each in launch.arguments]
        firsts = [passed.index(each) if isinstance(each.type, ir.MemRefType) else n for n, each in enumerate(passed)]
        if len(set(firsts)) < len(firsts):
            aliases.setdefault(launch.kernel, []).append(firsts)
    return aliases
