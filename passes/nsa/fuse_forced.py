"""Moves the blocks that every list holds out of NSA's selection branch, which gathers for one token at a time."""

from dataclasses import dataclass

from trilith.dialect import nsa
from trilith.dialect.composite import size_of
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import constant_of, name_of, ops_of, producer
from trilith.passes.base import Pass
from trilith.passes.dataflow import agree, can_feed, replace, restore_order

_BOUNDARIES = ("cu_seqlens_q", "cu_seqlens_k")
_LENGTH_AXIS = 1
_WIDEST_VALUES = 128  # The fused kernel holds two sums at once, and wider ones would not fit its registers.


@dataclass(frozen=True)
class FuseForced(Pass):
    """Makes an nsa.window_attention an nsa.local_attention, which also attends to a selection's forced blocks."""

    name = "nsa-fuse-forced"

    def run(self, module: ir.Operation) -> None:
        for selected in ops_of(module, nsa.SelectedAttention):
            if selected.forced is not None or not _holds_forced_blocks(selected):
                continue
            windows = ops_of(selected.operation.block, nsa.WindowAttention)
            if window := next((each for each in windows if _can_fuse(each, selected)), None):
                _fuse(window, selected)


def _holds_forced_blocks(selected: nsa.SelectedAttention) -> bool:
    """Whether the lists were ranked for these queries' positions, and nothing cuts them."""
    ranking = producer(selected.block_indices)
    return (
        isinstance(ranking, nsa.SelectBlocks | nsa.RankedAttention)
        and ranking.block_counts is None
        and selected.block_counts is None
        and selected.slots == selected.block_indices.type.shape[3] >= nsa.FORCED_BLOCKS
        and agree(ranking, selected, "block_size", *_BOUNDARIES)
        and any(_is_length(ranking.key_length, of=tensor) for tensor in (selected.k, selected.v))
    )


def _is_length(length: Value, of: Value) -> bool:
    op = producer(length)
    if op is not None and name_of(op) == "tensor.dim":
        return bool(op.operands[0] == of and constant_of(op.operands[1]) == _LENGTH_AXIS)
    return constant_of(length) is not None and constant_of(length) == size_of(of, _LENGTH_AXIS)


def _can_fuse(window: nsa.WindowAttention, selected: nsa.SelectedAttention) -> bool:
    return (
        agree(window, selected, "q", "k", "v", "scale", *_BOUNDARIES)
        and window.window >= 2 * selected.block_size
        and window.v.type.shape[3] <= _WIDEST_VALUES
        and can_feed(window.operands, [selected])
    )


def _fuse(window: nsa.WindowAttention, selected: nsa.SelectedAttention) -> None:
    with ir.InsertionPoint(window), window.location:
        local = nsa.LocalAttention.taking(window, block_size=selected.block_size)
    with ir.InsertionPoint(selected), selected.location:
        rest = nsa.SelectedAttention.taking(selected, forced=local.forced, forced_lse=local.forced_lse)
    for old, new in ((window, local), (selected, rest)):
        replace(old, output=new.output, lse=new.lse, attention=new.attention)
    restore_order(local.operation.block)
