"""Moves NSA's gated sum into the epilogues of the branches."""

from dataclasses import dataclass
from typing import Any

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ancestors, ops_of, producer, users
from trilith.passes.base import Pass

# Selection waits for the compressed branch's scores, so it comes last and the window can run in between.
_ORDER = (nsa.CompressedAttention, nsa.WindowAttention, nsa.SelectedAttention)


@dataclass(frozen=True)
class FuseGates(Pass):
    """Folds an nsa.gated_combine into its branches, each of which then scales its result and adds the one before."""

    name = "nsa-fuse-gates"

    def run(self, module: ir.Operation) -> None:
        for combine in ops_of(module, nsa.GatedCombine):
            if chain := _plan_chain(combine):
                _fuse(combine, chain)


@dataclass(frozen=True)
class _Link:
    branch: nsa.Branch
    gate: Value
    before: Any  # the op ahead of which the branch is rebuilt


def _plan_chain(combine: nsa.GatedCombine) -> list[_Link]:
    """Where each branch goes: as late as the readers of its lse and the next branch allow. Empty if one cannot move."""
    if not all(map(_is_bare_branch, combine.branches)):
        return []
    block = list(combine.operation.block.operations)
    positions = {op.operation: number for number, op in enumerate(block)}
    branches = [producer(value) for value in combine.branches]
    if any(branch.operation not in positions for branch in branches):
        return []

    def position(op: Any) -> int:
        """Where `op`, or the op around it, stands in the block; -1 for what lies outside."""
        around = () if op is None else (op, *ancestors(op))
        return next((positions[each.operation] for each in around if each.operation in positions), -1)

    moving = {position(branch) for branch in branches}
    pairs = sorted(zip(branches, combine.gates, strict=True), key=lambda pair: _ORDER.index(type(pair[0])))
    chain: list[_Link] = []
    latest = position(combine)
    for branch, gate in reversed(pairs):
        latest = min([latest, *(place for place in map(position, users(branch.lse)) if place >= 0)])
        sources = {position(producer(value)) for value in (gate, *branch.operands)}
        if max(sources) >= latest or sources & moving:
            return []
        chain.insert(0, _Link(branch, gate, block[latest]))
    return chain


def _is_bare_branch(value: Value) -> bool:
    branch = producer(value)
    return isinstance(branch, nsa.Branch) and branch.gate is None and branch.addend is None and len(users(value)) == 1


def _fuse(combine: nsa.GatedCombine, chain: list[_Link]) -> None:
    total = None
    for link in chain:
        with ir.InsertionPoint(link.before), link.branch.location:
            fused = type(link.branch)(**link.branch.fields() | {"gate": link.gate, "addend": total})
        link.branch.lse.replace_all_uses_with(fused.lse)
        link.branch.attention.replace_all_uses_with(fused.attention)
        total = fused.output
    combine.result.replace_all_uses_with(total)
    combine.operation.erase()
    for link in chain:
        link.branch.operation.erase()
