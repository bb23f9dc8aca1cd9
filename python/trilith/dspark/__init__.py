"""DSpark speculative decoding: draft, score, schedule and verify. docs/dspark.md has the definitions."""

from trilith.dspark._drafting import DraftResult, draft, markov_logits
from trilith.dspark._modules import (
    DraftBlockResult,
    DSparkMarkovHead,
    DSparkScheduler,
    load_deepspec_checkpoint,
)
from trilith.dspark._scheduling import AllocationResult, ScheduleResult, allocate, confidence, schedule
from trilith.dspark._steps import add_correction, embed, pick, project, stack, truncate
from trilith.dspark._tuning import fit_temperatures, measure_step_curve
from trilith.dspark._verification import VerificationResult, verify, verify_speculative

__all__ = [
    "AllocationResult",
    "DSparkMarkovHead",
    "DSparkScheduler",
    "DraftBlockResult",
    "DraftResult",
    "ScheduleResult",
    "VerificationResult",
    "add_correction",
    "allocate",
    "confidence",
    "draft",
    "embed",
    "fit_temperatures",
    "load_deepspec_checkpoint",
    "markov_logits",
    "measure_step_curve",
    "pick",
    "project",
    "schedule",
    "stack",
    "truncate",
    "verify",
    "verify_speculative",
]
