"""Prefill on a pool of states, with snapshots for the prefix cache, beside SGLang's Triton kernels."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from bench import libraries
from bench.case import HALF_BYTES, PEER_TOLERANCE, TRILITH, Case, Contender, Error, Trial, Work
from bench.cases.kda_problem import RAGGED, RAW, WIDTH, output_tolerance
from bench.cases.serving_problem import Batch, batch, errors, judged_heads, recurred, stray_writes
from bench.timers import COLD_L2, GRAPH
from trilith.kda import chunk_kda

_CHUNK = 64


def _snapshot_chunk(length: int) -> int:
    """The last that the sequence leaves unfinished, or -1. The engine takes an aligned state from the pool itself."""
    return length // _CHUNK if length > _CHUNK and length % _CHUNK else -1


def _snapshots(x: Batch) -> tuple[Tensor, Tensor]:
    """The buffer, and for each of its rows the chunk at whose start it takes the state."""
    return x.pool.new_zeros(len(x.lengths), *x.pool.shape[1:]), x.slots.new_tensor([*map(_snapshot_chunk, x.lengths)])


def _errors(before: Batch, tolerance: float, results: dict[str, Tensor]) -> dict[str, Error]:
    heads = judged_heads(before)

    def sample(sequence: int) -> dict[str, tuple[Tensor, Tensor]]:
        rows, length = before.rows(sequence), before.lengths[sequence]
        offset = _CHUNK * max(_snapshot_chunk(length), 0)
        output, (snapshot, state) = recurred(before, sequence, before.qkv[rows], [offset, length])
        pairs = {
            "o": (results["o"][0, rows, heads], output),
            "state": (results["state"][before.slots[sequence]][heads], state),
        }
        if "snapshots" in results:
            pairs["snapshots"] = results["snapshots"][sequence, heads], snapshot * bool(offset)
        return pairs

    strays = stray_writes(before.pool, results["state"], before.slots)
    return errors(before, results, sample, tolerance) | {"other slots": strays}


def _chunks(x: Batch, **states: Any) -> Any:
    return chunk_kda(**x.by_head(x.qkv) | x.gating() | RAW, state_v_first=True, cu_seqlens=x.cu_seqlens, **states)


def _trilith(x: Batch) -> Trial:
    snapshots, chunks = _snapshots(x)
    kept = {"snapshots": snapshots, "snapshot_offsets": chunks * _CHUNK}

    def run() -> dict[str, Tensor]:
        output, _ = _chunks(x, initial_state=x.pool, ssm_state_indices=x.slots, null_slot=0, **kept)
        return {"o": output, "state": x.pool, "snapshots": snapshots}

    return Trial(run, partial(_errors, x.frozen(), output_tolerance(x.qkv.dtype)))


def _without_a_pool(x: Batch) -> Trial:
    def check(results: tuple[Tensor, Tensor]) -> dict[str, Error]:
        output, states = results
        return _errors(
            x, output_tolerance(x.qkv.dtype), {"o": output, "state": x.pool.index_copy(0, x.slots.long(), states)}
        )

    return Trial(partial(_chunks, x, initial_state=x.pool[x.slots], output_final_state=True), check)


def _sglang(x: Batch) -> Trial:
    """As in the engine's graphs, the tables of chunks are made beforehand, since all layers share them."""
    kernels, index = (import_module(f"sglang.kernels.ops.attention.fla.{name}") for name in ("kda", "index"))
    snapshots, chunks = _snapshots(x)
    boundaries = torch.tensor([0, *x.lengths]).cumsum(0, dtype=torch.int32)
    arguments = x.gating() | {
        "initial_state": x.pool,
        "initial_state_indices": x.slots,
        "cu_seqlens": x.cu_seqlens,
        "track_state": snapshots,
        "track_chunk_idx": chunks,
        "chunk_indices": index.prepare_chunk_indices(boundaries, _CHUNK).to(x.slots.device),
        "chunk_offsets": index.prepare_chunk_offsets(boundaries, _CHUNK).to(x.slots.device),
    }

    def run() -> dict[str, Tensor]:
        output = kernels.chunk_kda(**x.by_head(x.qkv), use_qk_l2norm_in_kernel=True, beta_is_raw=True, **arguments)
        return {"o": output, "state": x.pool, "snapshots": snapshots}

    return Trial(run, partial(_errors, x.frozen(), PEER_TOLERANCE))


def prefill_case(lengths: tuple[int, ...], heads: int) -> Case:
    tokens, states = sum(lengths), 2 * len(lengths) + sum(_snapshot_chunk(length) > 0 for length in lengths)
    return Case(
        name=f"serve-prefill-{tokens}x{heads}",
        description=f"chunk_kda on a float32 pool with snapshots, {tokens} tokens in {len(lengths)} sequences, "
        f"{heads} heads of {WIDTH}",
        inputs=partial(batch, lengths, heads),
        contenders=(
            Contender(TRILITH, _trilith),
            Contender("no pool or snapshots", _without_a_pool, is_variant=True),
            Contender("SGLang", _sglang, slow=True, library=libraries.SGLANG),
        ),
        timers=(GRAPH, COLD_L2),
        work=Work(6 * WIDTH**2 * tokens * heads, heads * WIDTH * (5 * HALF_BYTES * tokens + 4 * WIDTH * states)),
    )


CASES = tuple(prefill_case(RAGGED, heads) for heads in (12, 32))
