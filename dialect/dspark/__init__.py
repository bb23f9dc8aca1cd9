"""The `dspark` dialect: drafting, scheduling and verification for speculative decoding.

docs/dspark.md has the formulas.
"""

from trilith.dialect.dspark.base import Dspark
from trilith.dialect.dspark.drafting import HEADS, Draft, MarkovLogits

__all__ = ["HEADS", "Draft", "Dspark", "MarkovLogits"]
