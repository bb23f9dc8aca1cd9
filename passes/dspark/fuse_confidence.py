"""Moves the scheduler's first steps into the confidence head that feeds it."""

from dataclasses import dataclass

from trilith.dialect import dspark
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, producer
from trilith.passes.base import Pass
from trilith.passes.dataflow import can_feed, replace, restore_order


@dataclass(frozen=True)
class FuseConfidence(Pass):
    """Joins a dspark.confidence with the calibration and the survivals of the dspark.schedule or allocate after it.

    The logits then stay in registers. The sort keeps its own launch: it needs all requests in one workgroup, which
    alone would take far longer over the hidden states than a launch does.
    """

    name = "dspark-fuse-confidence"

    def run(self, module: ir.Operation) -> None:
        for admission in ops_of(module, dspark.Admission):
            head = producer(admission.scores)
            if isinstance(head, dspark.Confidence) and _can_fuse(head, admission):
                _fuse(head, admission)


def _can_fuse(head: dspark.Confidence, admission: dspark.Admission) -> bool:
    together = head.operation.block == admission.operation.block
    return together and not admission.calibrated and can_feed([admission.temperatures], [head])


def _fuse(head: dspark.Confidence, admission: dspark.Admission) -> None:
    with ir.InsertionPoint(head), head.location:
        fused = dspark.ConfidenceSurvival.taking(head, admission)
    changes = {"scores": fused.survival, "temperatures": None, "fixed_temperatures": (), "calibrated": True}
    with ir.InsertionPoint(admission), admission.location:
        rest = type(admission)(**admission.fields() | changes)
    replace(admission, **{name: getattr(rest, name) for name, _, _ in rest.bound().outputs()})
    replace(head, logits=fused.logits)
    restore_order(fused.operation.block)
