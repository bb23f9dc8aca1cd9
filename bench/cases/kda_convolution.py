"""The short causal convolution each way, beside FLA and a copy of as many bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench import libraries
from bench.case import HALF_BYTES, PEER_TOLERANCE, TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.cases.copying import copy_of
from bench.cases.kda_problem import error
from bench.timers import COLD_L2
from trilith._torch.accuracy import TOLERANCES
from trilith.kda import causal_conv1d
from trilith.kda._reference.convolution import convolve

_TAPS = 4
_JUDGED_CHANNELS = slice(None, None, 61)  # of every token
_RAGGED = (1203, 638, 868, 821, 1293, 1238, 1436, 695)


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    d_y: Tensor
    cu_seqlens: Tensor | None


def _inputs(lengths: Sequence[int], channels: int, draw: Draw) -> Inputs:
    x, d_y = (draw.normal(1, sum(lengths), channels) for _ in range(2))
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=draw.device)
    return Inputs(x, draw.normal(channels, _TAPS) / 2, d_y, bounds if len(lengths) > 1 else None)


def _errors(given: Inputs, backward: bool, tolerance: float, results: Sequence[Tensor]) -> dict[str, Error]:
    some = _JUDGED_CHANNELS
    x, weight = given.x[..., some].double().requires_grad_(), given.weight[some].double().requires_grad_()
    with torch.enable_grad():
        y = convolve(x, weight, cu_seqlens=given.cu_seqlens, silu=True)[0]
    if not backward:
        return {"y": error(results[0], results[0][..., some], y.detach(), tolerance)}
    (dx, d_weight), exact = results, torch.autograd.grad(y, (x, weight), given.d_y[..., some].double())
    return {
        "dx": error(dx, dx[..., some], exact[0], tolerance),
        "dweight": error(d_weight, d_weight[some], exact[1], tolerance),
    }


def _trial(op: Callable[..., Any], tolerance: float, backward: bool, given: Inputs) -> Trial:
    leaves = [each.detach().requires_grad_(backward) for each in (given.x, given.weight)]
    run = partial(op, *leaves, activation="silu", cu_seqlens=given.cu_seqlens)
    if backward:
        run = partial(torch.autograd.grad, run()[0], leaves, given.d_y, retain_graph=True)
    return Trial(run, partial(_errors, given, backward, tolerance))


def _trilith(backward: bool, given: Inputs) -> Trial:
    return _trial(causal_conv1d, TOLERANCES[given.x.dtype], backward, given)


def _fla(backward: bool, given: Inputs) -> Trial:
    return _trial(import_module("fla.modules.causal_conv1d.ops").causal_conv1d, PEER_TOLERANCE, backward, given)


def convolution_case(lengths: tuple[int, ...], channels: int, *, backward: bool) -> Case:
    way, elements = "backward" if backward else "forward", sum(lengths) * channels
    moved = (2 + backward) * HALF_BYTES * elements
    return Case(
        name=f"kda-conv-{way}-{sum(lengths)}x{channels}{'-packed' * (len(lengths) > 1)}",
        description=f"causal_conv1d {way}, {sum(lengths)} tokens in {len(lengths)} sequences, {channels} channels",
        inputs=partial(_inputs, lengths, channels),
        contenders=(
            Contender(TRILITH, partial(_trilith, backward)),
            copy_of(moved),
            Contender("FLA", partial(_fla, backward), slow=True, library=libraries.FLA),
        ),
        timers=(COLD_L2,),
        work=Work(flops=2 * _TAPS * (1 + 2 * backward) * elements, bytes=moved),
    )


CASES = tuple(convolution_case(each, 4096, backward=back) for back in (False, True) for each in ((8192,), _RAGGED))
