"""A training step of NSA's layer, and how much of it lies outside the op and the matrix products."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.case import TRILITH, Case, Contender, Draw, Error, Timer, Trial
from bench.timers import COLD_L2, seconds_by_kernel
from trilith._tools.catalogue.problem import References
from trilith._torch.accuracy import relative_error
from trilith.nsa import NativeSparseAttention

_OP = re.compile(r"nsa_(?!rotation|gates)")
_PRODUCT = re.compile(r"nvjet|gemm|cutlass|cublas", re.IGNORECASE)
_CHECKED_TOKENS = 640  # past the window, and too few for a choice of blocks, which rounding could change
_TOLERANCE = 0.015  # The layer rounds to 16 bits after each of its ops, in both directions.
_PROFILES = 3


class _Inputs(NamedTuple):
    layer: NativeSparseAttention
    x: Tensor
    d_output: Tensor


def _inputs(hidden: int, heads: int, key_heads: int, width: int, tokens: int, draw: Draw) -> _Inputs:
    torch.manual_seed(0)
    layer = NativeSparseAttention(hidden, heads, key_heads, width).to(draw.device, draw.dtype)
    return _Inputs(layer, draw.normal(1, tokens, hidden), draw.normal(1, tokens, hidden))


def _step(layer: NativeSparseAttention, x: Tensor, d_output: Tensor) -> dict[str, Tensor]:
    leaves = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    output, _, _ = layer(leaves["x"])
    gradients = torch.autograd.grad(output, list(leaves.values()), d_output)
    return {"output": output.detach()} | {f"d{name}": each for name, each in zip(leaves, gradients, strict=True)}


def _check(inputs: _Inputs, found: dict[str, Tensor]) -> dict[str, Error]:
    """The layer is causal, so the reference stops early. For the gradients, the whole step runs once more with the
    later tokens' part of `d_output` set to zero.
    """
    layer, x, d_output = inputs
    start, sampled = slice(_CHECKED_TOKENS), torch.zeros_like(d_output)
    sampled[:, start] = d_output[:, start]
    judged = _step(layer, x, sampled) | {"output": found["output"]}
    judged |= {name: judged[name][:, start] for name in ("output", "dx")}
    with References():
        exact = _step(copy.deepcopy(layer).double(), x[:, start].double(), d_output[:, start].double())
    errors = {name: relative_error(judged[name], each) for name, each in exact.items()}
    return {
        name: Error(error if found[name].isfinite().all() else torch.inf, _TOLERANCE) for name, error in errors.items()
    }


def _trial(inputs: _Inputs) -> Trial:
    return Trial(partial(_step, *inputs), partial(_check, inputs))


def is_outside(kernel: str) -> bool:
    return not (_OP.match(kernel) or _PRODUCT.search(kernel))


def _outside(run: Callable[[], Any]) -> list[float]:
    profiles = (seconds_by_kernel(run) for _ in range(_PROFILES))
    return [sum(seconds for kernel, seconds in each.items() if is_outside(kernel)) for each in profiles]


OUTSIDE = Timer("outside the op and the products", _outside)


def layer_case(name: str, hidden: int, heads: int, key_heads: int, width: int, tokens: int) -> Case:
    sizes = f"hidden {hidden}, {tokens} tokens, {heads}/{key_heads} heads of {width}"
    inputs, contenders = partial(_inputs, hidden, heads, key_heads, width, tokens), (Contender(TRILITH, _trial),)
    description = f"NSA's layer, forward and backward, {sizes}"
    return Case(name, description, inputs, contenders, (COLD_L2, OUTSIDE), measures_memory=True)


CASES = (layer_case("nsa-layer-32k", 2560, 64, 4, 128, 32768),)
