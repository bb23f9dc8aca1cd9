"""The `dspark` dialect: drafting, scheduling and verification for speculative decoding.

docs/dspark.md has the formulas.
"""

from trilith.dialect.dspark.base import Dspark
from trilith.dialect.dspark.drafting import Draft, FusedSteps, MarkovLogits
from trilith.dialect.dspark.scheduling import Admission, Allocate, Confidence, ConfidenceSurvival, Schedule
from trilith.dialect.dspark.shards import Nominate
from trilith.dialect.dspark.steps import Add, Gather, Head, Pick, Primitive, Project, Slice, Stack
from trilith.dialect.dspark.verification import Accept, Judge

__all__ = [
    "Accept",
    "Add",
    "Admission",
    "Allocate",
    "Confidence",
    "ConfidenceSurvival",
    "Draft",
    "Dspark",
    "FusedSteps",
    "Gather",
    "Head",
    "Judge",
    "MarkovLogits",
    "Nominate",
    "Pick",
    "Primitive",
    "Project",
    "Schedule",
    "Slice",
    "Stack",
]
