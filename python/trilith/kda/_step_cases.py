"""The decoding step, called as a layer calls it: with three convolutions, a raw gate and the gated norm."""

from functools import partial
from typing import Any

import torch

from trilith import kda
from trilith._tools.catalogue.entry import Entry
from trilith._tools.catalogue.problem import Draw, Errors, Problem, References, Tensors, Work, compare, widened
from trilith._torch.accuracy import TOLERANCES

TAPS = 4


def step_inputs(draw: Draw, batch: int, heads: int, width: int) -> Tensors:
    channels, wide = heads * width, partial(draw.normal, dtype=torch.float32)
    x = {name: draw.normal(batch, 1, channels) for name in ("q", "k", "v", "g", "norm_gate")}
    x |= {"beta": draw.normal(batch, 1, heads), "state": wide(batch, heads, width, width)}
    x |= {"A_log": wide(heads) / 4, "dt_bias": 2 * wide(channels) - 3, "norm_weight": 1 + draw.normal(width) / 4}
    x |= {f"weight_{name}": draw.normal(channels, TAPS) / 2 for name in "qkv"}
    return x | {f"cache_{name}": draw.normal(batch, channels, TAPS) for name in "qkv"}


def run_step(x: Tensors, state_v_first: bool = True) -> Tensors:
    """The output, and the states that it has updated."""
    given: dict[str, Any] = {name: each for name, each in x.items() if not name.startswith(("weight_", "cache_"))}
    weights, caches = ([x[f"{kind}_{name}"] for name in "qkv"] for kind in ("weight", "cache"))
    given |= {"conv_weight": weights, "conv_state": caches}
    output = kda.decode_step(**given, norm_activation="sigmoid", state_v_first=state_v_first)
    return {"o": output} | {name: each for name, each in x.items() if name.startswith(("state", "cache_"))}


def judge_step(before: Tensors, tolerance: float, found: Tensors, state_v_first: bool = True) -> Errors:
    with References():
        expected = run_step(widened(before), state_v_first)
    return compare(found, expected, dict.fromkeys(expected, tolerance))


def _step(draw: Draw, batch: int, heads: int, width: int, v_first: int) -> Problem:
    x = step_inputs(draw, batch, heads, width)
    before = {name: each.clone() for name, each in x.items()}
    judge = partial(judge_step, before, TOLERANCES[draw.dtype], state_v_first=bool(v_first))
    return Problem(partial(run_step, x, bool(v_first)), judge, Work(touched={("*", "*state*"): 2}))


ENTRIES = (
    Entry(
        "kda-step",
        "decode_step: the convolution, the recurrence and the norm in one launch",
        _step,
        {"batch": 64, "heads": 32, "width": 128, "v_first": 1},
        checked={"batch": 3},
        emulated={"batch": 2, "heads": 1, "width": 32},
        functions=("decode_step",),
    ),
)
