"""Splits the whole KDA op, and its backward op, into their primitives."""

from dataclasses import dataclass

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info
from trilith.dialect.structure import ops_of
from trilith.passes.base import Pass


@dataclass(frozen=True)
class KdaDecompose(Pass):
    """Rewrites kda.chunk as its input transforms, the stage that is parallel over chunks, and the serial one.

    kda.chunk_backward becomes the same stages, then the serial one in reverse, and one that is parallel again.
    kda.saved_chunk_backward needs only those two. kda.prefill has a serial stage of its own.
    """

    name = "kda-decompose"

    def run(self, module: ir.Operation) -> None:
        for op in ops_of(module, kda.Chunked):
            with ir.InsertionPoint(op), op.location:
                results = _stages(op)
            for old, new in zip(op.results, results, strict=True):
                old.replace_all_uses_with(new)
            op.operation.erase()


def _stages(op: kda.Chunked) -> list[Value]:
    if isinstance(op, kda.Prefill):
        return _prefill(op)
    group = op.v.type.shape[2] // op.k.type.shape[2] if op.has_head_gate and op.normalize else 0
    if isinstance(op, kda.SavedChunkBackward):
        restored = kda.Restore.taking(op, resumes=op.initial_state is not None, head_gate_group=group)
        return _back(op, dict(zip(kda.SAVED_TILES, restored.results, strict=True)))
    prepared = _prepare(op)
    scan = _scan(op, prepared)
    tiles = {name: getattr(prepared if name in prepared.specs else scan, name) for name in kda.SAVED_TILES}
    if isinstance(op, kda.ChunkBackward):
        return _back(op, tiles)
    if not isinstance(op, kda.SavingChunk):
        return [scan.output, scan.final_state]
    return [scan.output, scan.final_state, *kda.Save(**tiles, cu_seqlens=op.cu_seqlens, head_gate_group=group).results]


def _prepare(op: kda.Chunked, snapshot_offsets: Value | None = None) -> kda.Prepare:
    q, k = (kda.Normalize(x).result if op.normalize else x for x in (op.q, op.k))
    beta = op.beta if op.beta_form == "given" else kda.Strength.taking(op).result
    if op.has_head_gate:  # It is too little work for an op of its own.
        return kda.Prepare.taking(
            op, q=q, k=k, beta=beta, normalize=False, beta_form="given", snapshot_offsets=snapshot_offsets
        )
    g = op.g if op.gate_form == "given" else kda.Gate.taking(op).gates
    options = {"scale": op.scale, "safe_gate": op.safe_gate}
    return kda.Prepare(q, k, g, beta, cu_seqlens=op.cu_seqlens, snapshot_offsets=snapshot_offsets, **options)


def _unless_f32(remainder: Value | None) -> Value | None:
    return None if remainder is None or remainder.type.element_type == ir.F32Type.get() else remainder


def _prefill(op: kda.Prefill) -> list[Value]:
    """A split sequence is not expected to resume with the same bits."""
    prepared = _prepare(op, None if op.split else op.snapshot_offsets)
    remainder = _unless_f32(prepared.remainder)
    starts = kda.PrefillStarts.taking(op, prepared, remainder=remainder).result if op.split else None
    return list(kda.PrefillScan.taking(prepared, op, remainder=remainder, starts=starts).results)


def _scan(op: kda.Chunked, prepared: kda.Prepare) -> kda.Scan:
    remainder = _unless_f32(prepared.remainder)
    if not op.split:
        return kda.Scan.taking(op, prepared, remainder=remainder)
    starts = kda.SegmentStarts.taking(op, prepared, remainder=remainder).result
    return kda.Scan.taking(op, prepared, remainder=remainder, initial_state=None, starts=starts)


def _back(op: kda.ChunkBackward, tiles: dict[str, Value | None]) -> list[Value]:
    """`tiles` are the results of the forward stages, by their names."""
    scanned = {name: tiles.pop(name) for name in ("states", "updates")}
    # Then the scan's own dv serves all the rest. In f16 it might underflow where the other gradients do not.
    scan_gives_dv = op.beta_form != "given" and not element_info(op.v.type).lacks_range
    if scan_gives_dv:
        tiles["inverse"] = None
    tiles["remainder"] = _unless_f32(tiles["remainder"])
    reverse = (kda.SplitScanBackward if op.split else kda.ScanBackward).taking(op, **tiles)
    inputs = kda.InputsBackward.taking(reverse, op, **scanned, v=None if scan_gives_dv else op.v)
    dv = [reverse.d_residuals] if scan_gives_dv else inputs.dv
    d_initial_state = [] if op.initial_state is None else [reverse.d_initial_state]
    return [inputs.dq, inputs.dk, *dv, inputs.dg, inputs.dbeta, *inputs.d_parameters, *d_initial_state]
