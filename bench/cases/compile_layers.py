"""How the time to compile a model grows with its number of equal layers."""

import copy
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import trilith
from bench.case import TRILITH, Case, Contender, Draw, Error, Timer, Trial
from bench.cases.first_call import EVERY_CORE
from trilith import nsa
from trilith._runtime import program
from trilith._torch.accuracy import TOLERANCES, relative_error

_HEADS, _HEAD_WIDTH, _WINDOW = 4, 32, 16
_WIDTH = _HEADS * _HEAD_WIDTH


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(_WIDTH, eps=1e-5)
        self.q, self.k, self.v, self.o = (nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (each(normed).unflatten(2, (_HEADS, _HEAD_WIDTH)) for each in (self.q, self.k, self.v))
        output: Tensor = x + self.o(nsa.window_attention(q, k, v, _WINDOW)[0].flatten(2))
        return output


def _inputs(layers: int, draw: Draw) -> tuple[nn.Module, Tensor]:
    model = nn.Sequential(*(_Layer() for _ in range(layers))).to(draw.device, draw.dtype)
    return model.requires_grad_(False), draw.normal(2, 16, _WIDTH)


def _prepare(inputs: tuple[nn.Module, Tensor]) -> Trial:
    model, x = inputs

    def run() -> Any:
        with (
            tempfile.TemporaryDirectory(prefix="trilith-bench-") as cache,
            mock.patch.dict(os.environ, EVERY_CORE, TRILITH_CACHE_DIR=cache),
            mock.patch.dict(program._programs, clear=True),
        ):
            return trilith.compile(model, x, target=None if x.is_cuda else "sm_80")(x).cpu()

    def check(output: Tensor) -> dict[str, Error]:
        expected = copy.deepcopy(model).cpu().double()(x.cpu().double())
        return {"output": Error(relative_error(output, expected), TOLERANCES[x.dtype])}

    return Trial(run, check)


def _once(run: Callable[[], Any]) -> list[float]:
    start = time.perf_counter()
    run()
    return [time.perf_counter() - start]


def layers_case(layers: int) -> Case:
    return Case(
        name=f"compile-layers-{layers}",
        description=f"trilith.compile and the first call of {layers} equal attention layers, with an empty cache",
        inputs=partial(_inputs, layers),
        contenders=(Contender(TRILITH, _prepare, slow=True),),
        timers=(Timer("one sample", _once),),
        needs_gpu=False,
        dtype=torch.float16,
    )


CASES = tuple(map(layers_case, (3, 30, 60)))
