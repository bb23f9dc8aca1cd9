"""The `nsa` dialect: Native Sparse Attention as one op, and the primitives that it decomposes into.

Queries are the last tokens of their sequence: row i sits at position p = i + key length - query length. With
`cu_seqlens_q` and `cu_seqlens_k` the batch is 1, and each packed sequence is treated as if it were alone.
docs/nsa.md has the formulas.
"""

# ruff: noqa: F403
from trilith.dialect.nsa.backward import *
from trilith.dialect.nsa.base import *
from trilith.dialect.nsa.decoding import *
from trilith.dialect.nsa.fused import *
from trilith.dialect.nsa.inputs import *
from trilith.dialect.nsa.primitives import *
from trilith.dialect.nsa.straight_through import *
from trilith.dialect.nsa.whole import *
