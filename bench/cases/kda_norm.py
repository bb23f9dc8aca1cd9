"""The gated norm each way, beside FLA and a copy of as many bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bench import libraries
from bench.case import HALF_BYTES, PEER_TOLERANCE, TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.cases.copying import copy_of
from bench.cases.kda_problem import WIDTH, error
from bench.timers import COLD_L2
from trilith._torch.accuracy import TOLERANCES
from trilith.kda import rms_norm_gated

_EPSILON = 1e-5


class Inputs(NamedTuple):
    x: Tensor
    g: Tensor
    weight: Tensor
    d_y: Tensor


def _inputs(tokens: int, heads: int, draw: Draw) -> Inputs:
    x, g, d_y = (draw.normal(1, tokens, heads, WIDTH) for _ in range(3))
    return Inputs(x, g, 1 + draw.normal(WIDTH) / 4, d_y)


def _errors(given: Inputs, backward: bool, tolerance: float, results: Sequence[Tensor]) -> dict[str, Error]:
    x, g, weight = leaves = [each.double().requires_grad_() for each in given[:3]]
    y = functional.rms_norm(x, [WIDTH], weight, _EPSILON) * g.sigmoid()
    expected = torch.autograd.grad(y, leaves, given.d_y.double()) if backward else [y.detach()]
    triples = zip(("dx", "dg", "dweight") if backward else ("y",), results, expected, strict=True)
    return {name: error(found, found, right, tolerance) for name, found, right in triples}


def _trial(op: Callable[..., Any], tolerance: float, backward: bool, given: Inputs) -> Trial:
    leaves = [each.detach().requires_grad_(backward) for each in given[:3]]

    def forward() -> Sequence[Tensor]:
        return [op(*leaves, None, activation="sigmoid", eps=_EPSILON)]

    run = partial(torch.autograd.grad, forward(), leaves, given.d_y, retain_graph=True) if backward else forward
    return Trial(run, partial(_errors, given, backward, tolerance))


def _trilith(backward: bool, given: Inputs) -> Trial:
    return _trial(rms_norm_gated, TOLERANCES[given.x.dtype], backward, given)


def _fla(backward: bool, given: Inputs) -> Trial:
    return _trial(import_module("fla.modules.norm.fused_norm_gate").rms_norm_gated, PEER_TOLERANCE, backward, given)


def norm_case(tokens: int, heads: int, *, backward: bool) -> Case:
    way, moved = "backward" if backward else "forward", (3 + 2 * backward) * HALF_BYTES * tokens * heads * WIDTH
    return Case(
        name=f"kda-norm-{way}-{tokens}x{heads}",
        description=f"rms_norm_gated {way}, {tokens} tokens, {heads} heads of {WIDTH}, sigmoid gate",
        inputs=partial(_inputs, tokens, heads),
        contenders=(
            Contender(TRILITH, partial(_trilith, backward)),
            copy_of(moved),
            Contender("FLA", partial(_fla, backward), slow=True, library=libraries.FLA),
        ),
        timers=(COLD_L2,),
        work=Work(flops=0, bytes=moved),
    )


CASES = tuple(norm_case(8192, 32, backward=backward) for backward in (False, True))
