"""The `nsa` dialect: Native Sparse Attention as one op, and the primitives that it decomposes into.

Queries are the last tokens of their sequence: row i sits at position p = i + key length - query length. With
`cu_seqlens_q` and `cu_seqlens_k` the batch is 1, and each packed sequence is treated as if it were alone.
docs/nsa.md has the formulas.
"""

from trilith.dialect.nsa.ops import (
    Attention,
    Branch,
    Compress,
    CompressedAttention,
    GatedCombine,
    Nsa,
    SelectBlocks,
    SelectedAttention,
    WindowAttention,
)
from trilith.dialect.nsa.shapes import indices_type, lse_type, output_type, pooled_type

__all__ = [
    "Attention",
    "Branch",
    "Compress",
    "CompressedAttention",
    "GatedCombine",
    "Nsa",
    "SelectBlocks",
    "SelectedAttention",
    "WindowAttention",
    "indices_type",
    "lse_type",
    "output_type",
    "pooled_type",
]
