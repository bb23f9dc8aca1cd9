"""Prefill as an engine does it: the convolution and then the chunked op, on pools that also take the snapshots."""

from functools import partial
from typing import Any

import torch

from trilith import kda
from trilith._tools.catalogue.entry import Entry
from trilith._tools.catalogue.problem import Draw, Problem, Tensors, Work, by_reference
from trilith._torch.accuracy import TOLERANCES
from trilith.dialect.kda import CHUNK, SAFE_GATE

_TAPS = 4


def _prefill(draw: Draw, batch: int, tokens: int, heads: int, width: int, split: int) -> Problem:
    """Every other request is new, and each has a snapshot after its last whole chunk."""
    rows, channels, wide = (1, batch * tokens), 3 * heads * width, partial(draw.normal, dtype=torch.float32)
    x = {"x": draw.normal(*rows, channels), "weight": wide(channels, _TAPS) / 2}
    x |= {"g": draw.normal(*rows, heads, width), "beta": draw.normal(*rows, heads)}
    x |= {"dt_bias": 2 * wide(heads * width) - 3}
    pools = {"cache": draw.normal(2 * batch, _TAPS - 1, channels).mT, "pool": wide(2 * batch, heads, width, width)}
    slots = draw.order(batch)
    serving: dict[str, Any] = {"cu_seqlens": draw.boundaries(batch, tokens), "has_initial_state": slots % 2 == 0}
    serving |= {"snapshot_offsets": torch.full_like(slots, tokens // CHUNK * CHUNK), "snapshot_indices": slots + batch}
    options: dict[str, Any] = {"lower_bound": float(SAFE_GATE), "state_v_first": True, "split_sequences": bool(split)}
    options |= dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)

    def run(x: Tensors) -> Tensors:
        convolution: dict[str, Any] = serving | {"initial_state": x["cache"], "conv_state_indices": slots}
        y, _ = kda.causal_conv1d(x["x"], x["weight"], activation="silu", **convolution)
        q, k, v = y.view(*rows, 3, heads, width).unbind(2)
        recurrence: dict[str, Any] = serving | options | {"initial_state": x["pool"], "ssm_state_indices": slots}
        output, pool = kda.chunk_kda(q, k, v, x["g"], x["beta"], dt_bias=x["dt_bias"], **recurrence)
        return {"o": output, "pool": pool, "cache": x["cache"]}

    tolerances = dict.fromkeys(("o", "pool"), 2 * TOLERANCES[draw.dtype]) | {"cache": 0}
    exact = by_reference(run, x | {name: each.clone() for name, each in pools.items()}, tolerances)
    return Problem(
        partial(run, x | pools), exact.judge, Work(touched={("kda_convolve_slots", "x"): 2 * _TAPS / tokens})
    )


ENTRIES = (
    Entry(
        "kda-prefill",
        "causal_conv1d and chunk_kda on pools, with snapshots",
        _prefill,
        {"batch": 8, "tokens": 1000, "heads": 12, "width": 128, "split": 0},
        checked={"batch": 2, "tokens": 200},
        emulated={"batch": 2, "tokens": 70, "heads": 1, "width": 32},
        functions=("causal_conv1d", "chunk_kda"),
    ),
)
