"""What makes the backward pass of a variant, built from primitives, the same as that of the whole op."""

from dataclasses import dataclass

from trilith.dialect import nsa
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, producer, users
from trilith.passes.base import Pass
from trilith.passes.dataflow import agree, can_feed, replace, restore_order


@dataclass(frozen=True)
class FuseGateGradients(Pass):
    """Folds an nsa.gate_backward into the backward op of its branch, which then also gives the gate's gradient."""

    name = "nsa-fuse-gate-gradients"

    def run(self, module: ir.Operation) -> None:
        for branch in ops_of(module, nsa.BranchBackward):
            if isinstance(gating := producer(branch.d_output), nsa.GateBackward) and _can_fuse(gating, branch):
                _fuse(gating, branch)


@dataclass(frozen=True)
class MarkDistinct(Pass):
    """Notes which lists nsa.select_blocks chose, which a backward function cannot see. They hold no block twice."""

    name = "nsa-mark-distinct"

    def run(self, module: ir.Operation) -> None:
        for op in ops_of(module, nsa.SelectedAttention):
            if isinstance(producer(op.block_indices), nsa.SelectBlocks):
                op.attributes[nsa.DISTINCT] = ir.UnitAttr.get()


def _can_fuse(gating: nsa.GateBackward, branch: nsa.BranchBackward) -> bool:
    return (
        agree(gating, branch)
        and branch.gate is None
        and branch.attention == gating.branch
        and len(users(gating.d_branch)) == 1
        and not users(branch.d_gate)
        and can_feed([each for each in branch.operands if each != gating.d_branch], [gating])
    )


def _fuse(gating: nsa.GateBackward, branch: nsa.BranchBackward) -> None:
    with ir.InsertionPoint(branch), branch.location:
        fused = branch.declaration.taking(branch, gate=gating.gate, d_output=gating.d_output)
    if nsa.DISTINCT in branch.attributes:
        fused.attributes[nsa.DISTINCT] = ir.UnitAttr.get()
    replace(branch, dq=fused.dq, dk=fused.dk, dv=fused.dv)
    replace(gating, d_gate=fused.d_gate)
    restore_order(fused.operation.block)
