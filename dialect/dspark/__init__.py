"""The `dspark` dialect: drafting, scheduling and verification for speculative decoding.

docs/dspark.md has the formulas.
"""

from trilith.dialect.dspark.base import Dspark
from trilith.dialect.dspark.drafting import Draft, MarkovLogits, ScalarMarkovLogits
from trilith.dialect.dspark.scheduling import Admission, Allocate, Confidence, ConfidenceSurvival, Schedule
from trilith.dialect.dspark.verification import Accept, Judge

__all__ = [
    "Accept",
    "Admission",
    "Allocate",
    "Confidence",
    "ConfidenceSurvival",
    "Draft",
    "Dspark",
    "Judge",
    "MarkovLogits",
    "ScalarMarkovLogits",
    "Schedule",
]
