"""Verifying drafts as an engine does it: the convolution and then the recurrence, on pools that are only read."""

from functools import partial
from typing import Any

import torch

from trilith import kda
from trilith._tools.catalogue.entry import Entry
from trilith._tools.catalogue.problem import Draw, Problem, Tensors, by_reference
from trilith._torch.accuracy import TOLERANCES

_TAPS = 4


def _links(draw: Draw, batch: int, tokens: int) -> Tensors:
    """Of binary trees, a level at a time."""
    token = torch.arange(tokens, device=draw.device).repeat(batch, 1)
    return {"first_child": 2 * token + 1, "next_sibling": (token + 1).where(token % 2 == 1, -1)}


def _verify(draw: Draw, batch: int, tokens: int, heads: int, width: int, tree: int, head_gate: bool = False) -> Problem:
    channels, wide = 3 * heads * width, partial(draw.normal, dtype=torch.float32)
    x = {"x": draw.normal(batch, tokens, channels), "weight": wide(channels, _TAPS) / 2}
    gates = (heads,) if head_gate else (heads, width)
    recur = kda.fused_recurrent_gated_delta_rule if head_gate else kda.fused_recurrent_kda
    x |= {"g": draw.normal(batch, tokens, *gates), "beta": draw.normal(batch, tokens, heads)}
    x |= {"A_log": wide(heads) / 4, "dt_bias": 2 * wide(*gates).flatten() - 3}
    x |= {"cache": draw.normal(batch, _TAPS - 1, channels).mT, "pool": wide(batch, heads, width, width)}
    x["windows"] = draw.normal(batch, tokens, _TAPS - 1, channels).mT
    x["states"] = wide(batch, tokens, heads, width, width)
    slots, rows, links = draw.order(batch), draw.order(batch), _links(draw, batch, tokens)
    fused = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)

    def run(x: Tensors) -> Tensors:
        drafts: dict[str, Any] = {"intermediate_state_indices": rows}
        drafts["parents"] = kda.tree_parents(**links) if tree else None
        convolution: dict[str, Any] = drafts | {"intermediate_states": x["windows"], "conv_state_indices": slots}
        y, _ = kda.causal_conv1d_update(x["x"], x["cache"], None, x["weight"], activation="silu", **convolution)
        q, k, v = y.view(batch, tokens, 3, heads, width).unbind(2)
        recurrence: dict[str, Any] = drafts | fused | {name: x[name] for name in ("g", "beta", "A_log", "dt_bias")}
        recurrence |= {"initial_state": x["pool"], "ssm_state_indices": slots, "intermediate_states": x["states"]}
        output, _ = recur(q, k, v, **recurrence, state_v_first=True)
        return {"o": output, "states": x["states"], "windows": x["windows"]}

    tolerances = {"o": 2 * TOLERANCES[draw.dtype], "states": 2 * TOLERANCES[draw.dtype], "windows": 0}
    return by_reference(run, x, tolerances)


_SHAPE = {"batch": 32, "tokens": 8, "heads": 32, "width": 128}
_SMALL = {"batch": 2, "tokens": 3, "heads": 1, "width": 32}

ENTRIES = (
    Entry(
        "kda-drafts",
        "the convolution and KDA on chains of drafts",
        _verify,
        _SHAPE | {"tree": 0},
        checked={"batch": 3},
        emulated=_SMALL,
        functions=("causal_conv1d_update", "fused_recurrent_kda"),
    ),
    Entry(
        "gdn-drafts",
        "the convolution and the gated delta rule on trees of drafts",
        partial(_verify, head_gate=True),
        _SHAPE | {"tree": 1},
        checked={"batch": 3},
        emulated=_SMALL,
        functions=("causal_conv1d_update", "fused_recurrent_gated_delta_rule", "tree_parents"),
    ),
)
