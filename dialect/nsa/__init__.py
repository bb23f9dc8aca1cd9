"""The `nsa` dialect: Native Sparse Attention as one op, and the primitives that it decomposes into.

Queries are the last tokens of their sequence: row i sits at position p = i + key length - query length. With
`cu_seqlens_q` and `cu_seqlens_k` the batch is 1, and each packed sequence is treated as if it were alone.
docs/nsa.md has the formulas.
"""

from trilith.dialect.nsa.backward import (
    BranchBackward,
    CompressBackward,
    CompressedBackward,
    GateBackward,
    SelectedBackward,
    WindowBackward,
)
from trilith.dialect.nsa.base import DISTINCT, FORCED_BLOCKS, Branch, Nsa
from trilith.dialect.nsa.decoding import Append, PagedAttention
from trilith.dialect.nsa.fused import RANKED_GROUP_SIZES, LocalAttention, RankedAttention
from trilith.dialect.nsa.ops import (
    Attention,
    Compress,
    CompressedAttention,
    GatedCombine,
    SelectBlocks,
    SelectedAttention,
    WindowAttention,
)
from trilith.dialect.nsa.shapes import indices_type, lse_type, output_type, pooled_type
from trilith.dialect.nsa.straight_through import BlockWeightsBackward, ImportanceBackward, weights_type

__all__ = [
    "DISTINCT",
    "FORCED_BLOCKS",
    "RANKED_GROUP_SIZES",
    "Append",
    "Attention",
    "BlockWeightsBackward",
    "Branch",
    "BranchBackward",
    "Compress",
    "CompressBackward",
    "CompressedAttention",
    "CompressedBackward",
    "GateBackward",
    "GatedCombine",
    "ImportanceBackward",
    "LocalAttention",
    "Nsa",
    "PagedAttention",
    "RankedAttention",
    "SelectBlocks",
    "SelectedAttention",
    "SelectedBackward",
    "WindowAttention",
    "WindowBackward",
    "indices_type",
    "lse_type",
    "output_type",
    "pooled_type",
    "weights_type",
]
