"""Moves NSA's gated sum into the epilogues of the branches."""

from dataclasses import dataclass
from typing import TypeAlias

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, producer
from trilith.passes.base import Pass
from trilith.passes.dataflow import agree, can_feed, replace, restore_order

# Selection waits for the compressed branch's scores, so it comes last and the window can run in between.
_ORDER = (nsa.CompressedAttention, nsa.WindowAttention, nsa.SelectedAttention)

_Chain: TypeAlias = list[tuple[nsa.Branch, int]]  # each branch, with the number of its gate


@dataclass(frozen=True)
class FuseGates(Pass):
    """Folds an nsa.gated_combine into its branches, each of which then scales its result and adds the one before.

    Whatever else used a branch's bare result takes its `attention`.
    """

    name = "nsa-fuse-gates"

    def run(self, module: ir.Operation) -> None:
        for combine in ops_of(module, nsa.GatedCombine):
            if chain := _plan_chain(combine):
                _fuse(combine, chain)


def _plan_chain(combine: nsa.GatedCombine) -> _Chain:
    """The branches in the order of their sum. Empty if one cannot take a gate, or waits for one that follows it."""
    branches = [producer(value) for value in combine.branches]
    if not all(_is_bare(branch) and agree(branch, combine) for branch in branches):
        return []
    if len({branch.operation for branch in branches}) < len(branches):
        return []
    chain = sorted(zip(branches, range(len(branches)), strict=True), key=lambda link: _ORDER.index(link[0].declaration))
    for place, (branch, number) in enumerate(chain):
        inputs: list[Value] = [combine.gates[number], *branch.operands]
        if not can_feed(inputs, [later for later, _ in chain[place:]]):
            return []
    return chain


def _is_bare(op: object) -> bool:
    return isinstance(op, _ORDER) and op.gate is None and op.addend is None


def _fuse(combine: nsa.GatedCombine, chain: _Chain) -> None:
    block, total = combine.operation.block, None
    for branch, number in chain:
        with ir.InsertionPoint(branch), branch.location:
            fused = type(branch)(**branch.fields() | {"gate": combine.gates[number], "addend": total})
        replace(branch, output=fused.attention, lse=fused.lse, attention=fused.attention)
        total = fused.output
    replace(combine, result=total)
    restore_order(block)
