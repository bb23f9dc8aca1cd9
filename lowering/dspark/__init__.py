"""The kernels of DSpark."""

from collections.abc import Callable, Sequence
from typing import Any

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.lowering.dspark import steps
from trilith.lowering.dspark.accept import accept
from trilith.lowering.dspark.admission import admit
from trilith.lowering.dspark.confidence import confidence
from trilith.lowering.dspark.draft import draft
from trilith.lowering.dspark.heads import head
from trilith.lowering.dspark.markov import markov_logits
from trilith.lowering.dspark.rejection_sampling import rejection_sample
from trilith.lowering.dspark.shards import nominate
from trilith.lowering.host import Host

RULES: dict[type, Callable[[Any, Host], Sequence[Value]]] = {
    dspark.MarkovLogits: markov_logits,
    dspark.FusedSteps: draft,
    dspark.Slice: steps.slice_block,
    dspark.Stack: steps.stack,
    dspark.Gather: steps.gather,
    dspark.Head: head,
    dspark.Project: steps.project,
    dspark.Add: steps.add,
    dspark.Pick: steps.pick,
    dspark.Nominate: nominate,
    dspark.Confidence: confidence,
    dspark.ConfidenceSurvival: confidence,
    dspark.Schedule: admit,
    dspark.Allocate: admit,
    dspark.Judge: rejection_sample,
    dspark.Accept: accept,
}
