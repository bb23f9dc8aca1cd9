"""The `kda` dialect: Kimi Delta Attention as one op, and the primitives that it decomposes into.

Value head h reads the query and key head h // (value heads / heads). With `cu_seqlens` the batch is 1, and each packed
sequence is treated as if it were alone. docs/kda.md has the formulas.
"""

# ruff: noqa: F403
from trilith.dialect.kda.backward import *
from trilith.dialect.kda.base import *
from trilith.dialect.kda.chunked import *
from trilith.dialect.kda.convolution import *
from trilith.dialect.kda.drafts import *
from trilith.dialect.kda.elementwise import *
from trilith.dialect.kda.gated_delta_rule import *
from trilith.dialect.kda.norm import *
from trilith.dialect.kda.prefill import *
from trilith.dialect.kda.recurrent import *
from trilith.dialect.kda.saving import *
from trilith.dialect.kda.step import *
from trilith.dialect.kda.transforms import *
