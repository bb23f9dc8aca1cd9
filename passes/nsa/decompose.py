"""Splits the whole NSA op into its primitives."""

from dataclasses import dataclass
from typing import Any

from trilith.dialect import nsa
from trilith.dialect.composite import tensor_size
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, users
from trilith.passes.base import Pass, PassError


@dataclass(frozen=True)
class Decompose(Pass):
    """Rewrites nsa.attention as its primitives, leaving out the branches that are off."""

    name = "nsa-decompose"

    def run(self, module: ir.Operation) -> None:
        for op in ops_of(module, nsa.Attention):
            with ir.InsertionPoint(op), op.location:
                _decompose(op)
            op.operation.erase()


def _decompose(op: nsa.Attention) -> None:
    indices: Value = op.block_indices
    counts = op.block_counts
    gated: list[tuple[Value, Value]] = []
    if op.g_cmp is not None:
        compressed = _compressed_branch(op)
        gated.append((compressed.output, op.g_cmp))
        if indices is None:
            indices, counts = _select_blocks(op, compressed), None  # The counts have cut the lists already.
    if op.window > 0:
        window = nsa.WindowAttention(op.q, op.k, op.v, window=op.window, **_branch_fields(op))
        gated.append((window.output, op.g_swa))

    # An ungated selection branch adds the others to itself, which spares a tensor of ones.
    addend = _combine(gated) if gated and op.g_slc is None else None
    sizes = {"block_size": op.block_size, "slots": op.slots}
    output = nsa.SelectedAttention(
        op.q, op.k, op.v, indices, counts, addend=addend, **sizes, **_branch_fields(op)
    ).output
    if op.g_slc is not None:
        output = _combine([*gated, (output, op.g_slc)])

    if users(op.indices) and indices.type != op.indices.type:
        raise PassError(op, f"can give 'block_indices' back only if it is {op.indices.type}, found {indices.type}")
    op.output.replace_all_uses_with(output)
    op.indices.replace_all_uses_with(indices)


def _shared_fields(op: nsa.Attention) -> dict[str, Any]:
    return {"cu_seqlens_q": op.cu_seqlens_q, "cu_seqlens_k": op.cu_seqlens_k, "scale": op.scale}


def _branch_fields(op: nsa.Attention) -> dict[str, Any]:
    return _shared_fields(op) | {"output": op.output.type, "lse": nsa.lse_type(op.q), "attention": op.output.type}


def _compressed_branch(op: nsa.Attention) -> nsa.CompressedAttention:
    def pool(x: Value) -> Value:
        pooled = nsa.pooled_type(x, op.cu_seqlens_k, op.block_size)
        return nsa.Compress(x, op.cu_seqlens_k, op.block_size, pooled).result

    keys, values, key_length = pool(op.k), pool(op.v), tensor_size(op.k, 1)
    sizes = dict.fromkeys(("block_size", "stride"), op.block_size)
    return nsa.CompressedAttention(op.q, keys, values, key_length, **sizes, **_branch_fields(op))


def _select_blocks(op: nsa.Attention, compressed: nsa.CompressedAttention) -> Value:
    operands = (op.q, compressed.k, compressed.lse, compressed.key_length, op.block_counts)
    sizes = dict.fromkeys(("block_size", "entry_length", "stride"), op.block_size)
    return nsa.SelectBlocks(*operands, **sizes, result=op.indices.type, **_shared_fields(op)).result


def _combine(gated: list[tuple[Value, Value]]) -> Value:
    branches, gates = zip(*gated, strict=True)
    return nsa.GatedCombine(branches, gates, branches[0].type).result
