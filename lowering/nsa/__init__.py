"""The kernels of Native Sparse Attention."""

from collections.abc import Callable, Sequence
from typing import Any

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.lowering.host import Host
from trilith.lowering.nsa import decoding
from trilith.lowering.nsa.backward import compressed_backward, selected_backward, window_backward
from trilith.lowering.nsa.combine import gate_backward, gated_combine
from trilith.lowering.nsa.forward import compressed_attention, local_attention, selected_attention, window_attention
from trilith.lowering.nsa.pool import compress, compress_backward
from trilith.lowering.nsa.ranked import ranked_attention
from trilith.lowering.nsa.ranking import select_blocks
from trilith.lowering.nsa.straight_through import block_weights_backward, importance_backward

RULES: dict[type, Callable[[Any, Host], Sequence[Value]]] = {
    nsa.Compress: compress,
    nsa.CompressedAttention: compressed_attention,
    nsa.SelectBlocks: select_blocks,
    nsa.SelectedAttention: selected_attention,
    nsa.WindowAttention: window_attention,
    nsa.GatedCombine: gated_combine,
    **decoding.RULES,
    nsa.RankedAttention: ranked_attention,
    nsa.LocalAttention: local_attention,
    nsa.CompressedBackward: compressed_backward,
    nsa.SelectedBackward: selected_backward,
    nsa.WindowBackward: window_backward,
    nsa.CompressBackward: compress_backward,
    nsa.GateBackward: gate_backward,
    nsa.BlockWeightsBackward: block_weights_backward,
    nsa.ImportanceBackward: importance_backward,
}
