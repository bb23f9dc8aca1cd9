"""The KDA layer's decoding step between its projections, beside FLA's kernels as its layer calls them."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from bench import libraries
from bench.case import HALF_BYTES, PEER_TOLERANCE, TRILITH, Case, Contender, Trial, Work
from bench.cases.copying import copy_of
from bench.cases.kda_problem import RAW, WIDTH
from bench.timers import COLD_L2, GRAPH, HOST
from trilith import kda
from trilith._tools.catalogue.problem import Tensors
from trilith._torch.accuracy import TOLERANCES
from trilith.kda._step_cases import TAPS, judge_step, run_step, step_inputs

_EPSILON = 1e-6


def _trial(run: Callable[[], Tensors], x: Tensors, tolerance: float) -> Trial:
    """The check is of the first call, since each one moves the states on."""
    return Trial(run, partial(judge_step, {name: each.clone() for name, each in x.items()}, tolerance))


def _fused(x: Tensors) -> Trial:
    return _trial(partial(run_step, x), x, TOLERANCES[x["q"].dtype])


@torch.no_grad()  # FLA's convolution takes its decoding kernel only then.
def _one_by_one(x: Tensors, convolve: Callable[[str], Tensor], recur: Any, norm: Any) -> Tensors:
    flat = *map(convolve, "qkv"), x["g"], x["norm_gate"]
    q, k, v, g, gate = (torch.unflatten(each, 2, (-1, WIDTH)) for each in flat)
    states = {"initial_state": x["state"], "output_final_state": True, "state_v_first": True}
    o, state = recur(q=q, k=k, v=v, g=g, beta=x["beta"], A_log=x["A_log"], dt_bias=x["dt_bias"], **RAW, **states)
    caches = {name: each for name, each in x.items() if name.startswith("cache_")}
    return {"o": norm(o, gate).flatten(2), "state": state, **caches}


def _unfused(x: Tensors) -> Trial:
    def convolve(name: str) -> Tensor:
        return kda.causal_conv1d_update(x[name], x[f"cache_{name}"], None, x[f"weight_{name}"], None, "silu")[0]

    norm = partial(kda.rms_norm_gated, weight=x["norm_weight"], activation="sigmoid", eps=_EPSILON)
    return _trial(partial(_one_by_one, x, convolve, kda.fused_recurrent_kda, norm), x, TOLERANCES[x["q"].dtype])


def _fla(x: Tensors) -> Trial:
    modules, recur = import_module("fla.modules"), import_module("fla.ops.kda").fused_recurrent_kda
    layers = {name: modules.ShortConvolution(x[name].shape[2], TAPS, activation="silu") for name in "qkv"}
    for name, layer in layers.items():
        layer.weight = torch.nn.Parameter(x[f"weight_{name}"][:, None])
    norm = modules.FusedRMSNormGated(WIDTH, activation="sigmoid", eps=_EPSILON)
    norm.weight = torch.nn.Parameter(x["norm_weight"])

    def convolve(name: str) -> Any:
        return layers[name](x=x[name], cache=x[f"cache_{name}"], output_final_state=True)[0]

    return _trial(partial(_one_by_one, x, convolve, recur, norm), x, PEER_TOLERANCE)


def step_case(batch: int, heads: int = 32) -> Case:
    channels = batch * heads * WIDTH
    size = channels * (8 * WIDTH + HALF_BYTES * (6 + 3 * 2 * TAPS))  # the states each way, five inputs and the output
    return Case(
        name=f"kda-decoding-step-batch-{batch}",
        description=f"decode_step, batch {batch}, {heads} heads of {WIDTH}, softplus gate, float32 state, V first",
        inputs=partial(step_inputs, batch=batch, heads=heads, width=WIDTH),
        contenders=(
            Contender(TRILITH, _fused),
            Contender("unfused", _unfused, is_variant=True),
            copy_of(size),
            Contender("FLA", _fla, slow=True, library=libraries.FLA),
        ),
        timers=(GRAPH, COLD_L2, HOST),
        work=Work(flops=6 * WIDTH * channels, bytes=size),
    )


CASES = tuple(map(step_case, (1, 64)))
