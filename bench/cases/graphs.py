"""Models with ordinary ops, as one program and in eager PyTorch. Both run the attention on trilith's kernels."""

import copy
import runpy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import trilith
from bench.case import TRILITH, Case, Contender, Draw, Error, Timer, Trial
from bench.timers import COLD_L2, GRAPH
from trilith import nsa
from trilith._torch.accuracy import relative_error

_Inputs = tuple[nn.Module, tuple[Tensor, ...]]

_EXAMPLE = Path(__file__).parents[2] / "examples/hybrid_block.py"
_TOLERANCE = 0.005  # A model rounds to float16 after each of its ops.
_CHECKED_TOKENS = 128  # The models are causal, so the float64 reference can stop early.
_CALLS, _SAMPLES = 30, 9


class _Window(nn.Module):
    def __init__(self, width: int, head_width: int, window: int) -> None:
        super().__init__()
        self.head_width, self.window = head_width, window
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.q, self.kv, self.o = (nn.Linear(width, each, bias=False) for each in (width, 2 * head_width, width))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, kv = (each(normed).unflatten(2, (-1, self.head_width)) for each in (self.q, self.kv))
        output: Tensor = self.o(nsa.window_attention(q, kv, kv, self.window)[0].flatten(2))
        return output


def _window(width: int, head_width: int, tokens: int, draw: Draw) -> _Inputs:
    torch.manual_seed(0)
    return _Window(width, head_width, tokens // 4).to(draw.device, draw.dtype), (draw.normal(2, tokens, width),)


def _hybrid(width: int, head_width: int, tokens: int, draw: Draw) -> _Inputs:
    example, heads = runpy.run_path(str(_EXAMPLE)), width // head_width
    torch.manual_seed(0)
    block = example["HybridBlock"](width, head_width, heads, heads, block_size=64, block_counts=16, window_size=512)
    return block.to(draw.device, draw.dtype), (draw.normal(1, tokens, width), draw.integers(example["VOCABULARY"], 1))


def _trial(compiled: bool, inputs: _Inputs) -> Trial:
    model, (x, *others) = inputs
    model.requires_grad_(False)
    function = trilith.compile(model, x, *others, target=None if x.is_cuda else "sm_80") if compiled else model

    def check(results: Any) -> dict[str, Error]:
        found, start = tree_leaves(results), x[:, :_CHECKED_TOKENS].cpu().double()
        exact = tree_leaves(copy.deepcopy(model).cpu().double()(start, *(each.cpu() for each in others)))[0]
        errors = {"first tokens": relative_error(found[0][:, :_CHECKED_TOKENS].cpu(), exact)}
        if compiled:
            errors["beside eager"] = max(map(relative_error, found, tree_leaves(model(x, *others))))
        return {name: Error(error, _TOLERANCE) for name, error in errors.items()}

    return Trial(partial(function, x, *others), check)


def _back_to_back(run: Callable[[], Any]) -> list[float]:
    """Whichever is slower, the host or the GPU, sets this time."""
    samples = []
    for _ in range(_SAMPLES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            run()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / _CALLS)
    return samples


def _case(name: str, description: str, inputs: Callable[[Draw], _Inputs]) -> Case:
    contenders = Contender(TRILITH, partial(_trial, True)), Contender("eager PyTorch", partial(_trial, False))
    timers = Timer("back to back", _back_to_back), COLD_L2, GRAPH
    return Case(f"graph-{name}", description, inputs, contenders, timers, measures_memory=True, dtype=torch.float16)


def window_case(width: int, head_width: int, tokens: int) -> Case:
    description = f"a norm and three linear layers of {width} around a window of {tokens // 4}, 2 x {tokens} tokens"
    return _case("window", description, partial(_window, width, head_width, tokens))


def hybrid_case(width: int, head_width: int, tokens: int) -> Case:
    description = f"the hybrid block of the examples, at a hidden size of {width} and {tokens} tokens"
    return _case("hybrid-block", description, partial(_hybrid, width, head_width, tokens))


CASES = (window_case(2048, 128, 2048), hybrid_case(2048, 128, 4096))
