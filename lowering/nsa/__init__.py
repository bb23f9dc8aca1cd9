"""The kernels of Native Sparse Attention."""

from collections.abc import Callable, Sequence
from typing import Any

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.lowering.host import Host
from trilith.lowering.nsa.combine import gate_backward, gated_combine
from trilith.lowering.nsa.pool import compress, compress_backward
from trilith.lowering.nsa.ranking import select_blocks
from trilith.lowering.nsa.selected import selected_attention
from trilith.lowering.nsa.sweep import compressed_attention, window_attention

RULES: dict[type, Callable[[Any, Host], Sequence[Value]]] = {
    nsa.Compress: compress,
    nsa.CompressedAttention: compressed_attention,
    nsa.SelectBlocks: select_blocks,
    nsa.SelectedAttention: selected_attention,
    nsa.WindowAttention: window_attention,
    nsa.GatedCombine: gated_combine,
    nsa.CompressBackward: compress_backward,
    nsa.GateBackward: gate_backward,
}
