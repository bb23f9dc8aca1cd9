"""The `dspark` dialect: drafting, scheduling and verification for speculative decoding.

docs/dspark.md has the formulas.
"""

# ruff: noqa: F403
from trilith.dialect.dspark.base import *
from trilith.dialect.dspark.drafting import *
from trilith.dialect.dspark.sampling import *
from trilith.dialect.dspark.scheduling import *
from trilith.dialect.dspark.shards import *
from trilith.dialect.dspark.steps import *
from trilith.dialect.dspark.verification import *
