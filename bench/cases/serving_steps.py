"""A KDA layer's convolution and recurrence on pools, to decode and to verify drafts, beside SGLang's Triton kernels."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from bench import libraries
from bench.case import HALF_BYTES, PEER_TOLERANCE, TRILITH, Case, Contender, Error, Trial, Work
from bench.cases.copying import copy_of
from bench.cases.kda_problem import RAW, WIDTH, output_tolerance
from bench.cases.serving_problem import TAPS, Batch, batch, convolved, errors, judged_heads, recurred, stray_writes
from bench.timers import COLD_L2, GRAPH
from trilith import kda

Results = dict[str, Tensor]  # the output, and the two tensors in which a step leaves its states


def _sglang_kernel(module: str, name: str) -> Any:
    return getattr(import_module(f"sglang.kernels.ops.{module}"), name)


def _sglang_convolution(x: Batch) -> Callable[..., Tensor]:
    update = _sglang_kernel("mamba.causal_conv1d_triton", "causal_conv1d_update")
    return partial(
        update, conv_state=x.conv_pool.mT, weight=x.conv_weight, activation="silu", conv_state_indices=x.slots
    )


def _errors(before: Batch, rows: Tensor, tolerance: float, results: Results) -> dict[str, Error]:
    """Sequence n has left a state for each of its tokens at rows[n]."""
    heads = judged_heads(before)

    def sample(sequence: int) -> dict[str, tuple[Tensor, Tensor]]:
        qkv, windows = convolved(before, sequence)
        output, states = recurred(before, sequence, qkv, range(1, len(qkv) + 1))
        return {
            "o": (results["o"].view(len(before.qkv), -1, WIDTH)[before.rows(sequence), heads], output),
            "windows": (results["windows"][rows[sequence]], windows),
            "states": (results["states"][rows[sequence]][..., heads, :, :], states),
        }

    return errors(before, results, sample, tolerance)


def _decoding(x: Batch, tolerance: float, step: Callable[[], Tensor]) -> Trial:
    before = x.frozen()

    def check(results: Results) -> dict[str, Error]:
        strays = stray_writes(before.pool, results["states"], x.slots)
        return _errors(before, x.slots, tolerance, results) | {"other slots": strays}

    return Trial(lambda: {"o": step(), "windows": x.conv_pool, "states": x.pool}, check)


def _trilith_decoding(x: Batch) -> Trial:
    q, k, v, g, beta = (each[:, None] for each in (*x.qkv.chunk(3, 1), x.gate, x.beta))
    pools: dict[str, Any] = {
        "conv_state": x.conv_pool.mT,
        "state_indices": x.slots,
        "null_slot": 0,
        "state_v_first": True,
    }
    step = partial(kda.decode_step, q, k, v, g, beta, x.pool, conv_weight=x.conv_weight, **x.gating() | pools)
    return _decoding(x, output_tolerance(x.qkv.dtype), step)


def _sglang_decoding(x: Batch) -> Trial:
    convolve = _sglang_convolution(x)
    recur = _sglang_kernel("attention.fla.fused_recurrent", "fused_recurrent_kda_packed_decode")
    arguments = x.gating() | {"scale": WIDTH**-0.5, "initial_state": x.pool, "ssm_state_indices": x.slots}

    def step() -> Tensor:
        output = x.qkv.new_empty(len(x.qkv), 1, len(x.A_log), WIDTH)
        recur(convolve(x.qkv), x.gate, x.beta, out=output, use_qk_l2norm_in_kernel=True, **arguments)
        return output

    return _decoding(x, PEER_TOLERANCE, step)


def _verifying(x: Batch, tolerance: float, step: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Trial:
    """`step` takes the buffers of the drafts' windows and states, and each sequence's row in them."""
    before, count = x.frozen(), len(x.lengths)
    windows, states = (
        pool.new_full((count, x.lengths[0], *pool.shape[1:]), torch.nan) for pool in (x.conv_pool, x.pool)
    )
    rows = torch.arange(count, dtype=torch.int32, device=x.slots.device)

    def check(results: Results) -> dict[str, Error]:
        return _errors(before, rows, tolerance, results) | {"pool": stray_writes(before.pool, x.pool, rows[:0])}

    return Trial(lambda: {"o": step(windows.mT, states, rows), "windows": windows, "states": states}, check)


def _trilith_verifying(x: Batch) -> Trial:
    def step(windows: Tensor, states: Tensor, rows: Tensor) -> Tensor:
        shared: dict[str, Any] = {"cu_seqlens": x.cu_seqlens, "intermediate_state_indices": rows, "null_slot": 0}
        convolution: dict[str, Any] = {"conv_state_indices": x.slots, "intermediate_states": windows} | shared
        qkv, _ = kda.causal_conv1d_update(x.qkv, x.conv_pool.mT, weight=x.conv_weight, activation="silu", **convolution)
        pools: dict[str, Any] = {"initial_state": x.pool, "ssm_state_indices": x.slots, "intermediate_states": states}
        return kda.fused_recurrent_kda(**x.by_head(qkv) | x.gating() | RAW | shared | pools, state_v_first=True)[0]

    return _verifying(x, output_tolerance(x.qkv.dtype), step)


def _sglang_verifying(x: Batch) -> Trial:
    convolve, length = _sglang_convolution(x), x.lengths[0]
    recur = _sglang_kernel("attention.linear.fused_sigmoid_gating_recurrent", "fused_sigmoid_gating_delta_rule_update")
    arguments = x.gating() | {
        "softplus_beta": 1.0,
        "softplus_threshold": 20.0,
        "initial_state_source": x.pool,
        "initial_state_indices": x.slots,
        "cu_seqlens": x.cu_seqlens,
        "cache_steps": length,
        **dict.fromkeys(("is_kda", "use_qk_l2norm_in_kernel", "disable_state_update"), True),
    }

    def step(windows: Tensor, states: Tensor, rows: Tensor) -> Any:
        dense = x.qkv.view(-1, length, x.qkv.shape[1]).mT
        qkv = convolve(dense, intermediate_conv_window=windows, intermediate_state_indices=rows).mT.flatten(0, 1)
        q, k, v, a, b = x.by_head(qkv).values()
        return recur(
            q=q, k=k, v=v, a=a, b=b, intermediate_states_buffer=states, intermediate_state_indices=rows, **arguments
        )

    return _verifying(x, PEER_TOLERANCE, step)


def step_case(requests: int, length: int, heads: int = 32) -> Case:
    """One token is decoded, and several are verified."""
    name, ops, ours, theirs = (
        ("decode", "decode_step", _trilith_decoding, _sglang_decoding)
        if length == 1
        else ("verify", "causal_conv1d_update and fused_recurrent_kda", _trilith_verifying, _sglang_verifying)
    )
    channels, state = requests * heads * WIDTH, 4 * WIDTH + 3 * (TAPS - 1) * HALF_BYTES
    moved = channels * ((1 + length) * state + 5 * length * HALF_BYTES)
    return Case(
        name=f"serve-{name}-batch-{requests}",
        description=f"{ops} on a float32 pool, {requests} x {length} tokens, {heads} heads of {WIDTH}",
        inputs=partial(batch, (length,) * requests, heads),
        contenders=(Contender(TRILITH, ours), copy_of(moved), Contender("SGLang", theirs, library=libraries.SGLANG)),
        timers=(GRAPH, COLD_L2),
        work=Work(flops=6 * WIDTH * length * channels, bytes=moved),
    )


CASES = tuple(step_case(requests, length) for length in (1, 8) for requests in (1, 32, 256))
