"""The convolution, called as the layers call it: with SiLU, and by default with four taps and no bias."""

from functools import partial
from typing import Any

from trilith import kda
from trilith._tools.catalogue.entry import Entry
from trilith._tools.catalogue.problem import Draw, Problem, Tensors, Work, by_reference, with_gradients
from trilith._torch.accuracy import TOLERANCES
from trilith.dialect import kda as ops


def _inputs(draw: Draw, batch: int, tokens: int, channels: int, taps: int, bias: int) -> Tensors:
    sizes = {ops.B: batch, ops.T: tokens, ops.CHANNELS: channels, ops.TAPS: taps}
    return draw.operands(ops.Convolve, sizes, "x", "weight", *["bias"] * bool(bias))


def _training(draw: Draw, batch: int, tokens: int, channels: int, taps: int, bias: int, packed: int) -> Problem:
    x, bounds = _inputs(draw, batch, tokens, channels, taps, bias), draw.boundaries(batch, tokens) if packed else None

    def forward(x: Tensors) -> Tensors:
        rows = x["x"].flatten(0, 1)[None] if packed else x["x"]
        y, _ = kda.causal_conv1d(rows, x["weight"], x.get("bias"), activation="silu", cu_seqlens=bounds)
        return {"y": y.view(x["x"].shape)}

    tolerances = dict.fromkeys(("y", "dx", "dweight", "dbias"), TOLERANCES[draw.dtype])
    return by_reference(with_gradients(forward, list(x)), x | {"d_y": draw.normal(*x["x"].shape)}, tolerances)


def _decode(draw: Draw, batch: int, tokens: int, channels: int, taps: int, bias: int) -> Problem:
    x = _inputs(draw, batch, tokens, channels, taps, bias) | {"cache": draw.normal(batch, channels, taps)}
    options: dict[str, Any] = {"activation": "silu", "conv_state_indices": draw.order(batch)}

    def step(x: Tensors) -> Tensors:
        y, cache = kda.causal_conv1d_update(x["x"], x["cache"], None, x["weight"], x.get("bias"), **options)
        return {"y": y, "cache": cache}

    exact = by_reference(step, x | {"cache": x["cache"].clone()}, {"y": TOLERANCES[draw.dtype], "cache": 0})
    return Problem(partial(step, x), exact.judge, Work(touched={("*", "cache"): 2}))


_SHAPE = {"batch": 1, "tokens": 8192, "channels": 4096, "taps": 4, "bias": 0}

ENTRIES = (
    Entry(
        "kda-conv",
        "causal_conv1d, forward and backward",
        _training,
        _SHAPE | {"packed": 0},
        checked={"batch": 2, "tokens": 330},
        emulated={"batch": 1, "tokens": 40, "channels": 32},
        functions=("causal_conv1d",),
    ),
    Entry(
        "kda-conv-decode",
        "causal_conv1d_update on a pool of states",
        _decode,
        _SHAPE | {"batch": 64, "tokens": 1},
        checked={"batch": 3},
        emulated={"batch": 2, "tokens": 2, "channels": 32},
        functions=("causal_conv1d_update",),
    ),
)
