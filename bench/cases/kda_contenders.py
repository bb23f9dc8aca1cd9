"""The implementations of KDA, each bound to a case's inputs in the form that it takes."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench import libraries
from bench.case import Contender, Trial
from bench.cases.kda_problem import FEWEST_HEADS, GATES, TOKEN_INPUTS, WIDTH, Inputs, Shape, boundaries
from trilith.kda._reference.forward import transformed


class Call(NamedTuple):
    run: Callable[[], Sequence[Tensor]]  # gives the output and the final state
    leaves: Sequence[Tensor] = ()  # what a backward pass differentiates
    raw_gradients: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list  # from the leaves' own, and not timed


Bind = Callable[[Inputs, bool], Call]  # The flag asks for leaves.


def _on_raw_inputs(op: Callable[..., Any], x: Inputs, training: bool, **options: object) -> Call:
    names = (*TOKEN_INPUTS, "A_log", "dt_bias") if training else ()
    leaves = {name: getattr(x, name).detach().requires_grad_() for name in names}
    return Call(partial(op, **x.keywords() | leaves, **options), list(leaves.values()))


def trilith_chunks(x: Inputs, training: bool, split: bool | None = None) -> Call:
    from trilith.kda import chunk_gated_delta_rule, chunk_kda

    x = x if x.cu_seqlens is None else x._replace(cu_seqlens=x.cu_seqlens.to(x.q.device))
    if x.has_head_gate:
        return _on_raw_inputs(chunk_gated_delta_rule, x, training, split_sequences=split)
    return _on_raw_inputs(chunk_kda, x, training, safe_gate=x.lower_bound is not None, split_sequences=split)


def trilith_step(x: Inputs, training: bool) -> Call:
    from trilith.kda import fused_recurrent_kda

    return _on_raw_inputs(fused_recurrent_kda, x, training)


def _fla_chunks(x: Inputs, training: bool) -> Call:
    if x.has_head_gate:
        return _on_raw_inputs(import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule, x, training)
    os.environ["FLA_FLASH_KDA"] = "0"  # or FLA could hand these calls to FlashKDA, where that is installed
    return _on_raw_inputs(import_module("fla.ops.kda").chunk_kda, x, training, safe_gate=x.lower_bound is not None)


def fla_step(x: Inputs, training: bool) -> Call:
    return _on_raw_inputs(import_module("fla.ops.kda").fused_recurrent_kda, x, training)


def _activated(x: Inputs, tokens: Sequence[Tensor]) -> list[Tensor]:
    """With the batch and the tokens on one axis. The gate is a natural logarithm, and it and beta are float32.

    Each value head has its own queries and keys.
    """
    raw: dict[str, Any] = dict(zip(TOKEN_INPUTS, tokens, strict=True)) | x.transforms()
    q, k, v, g, beta = (each.flatten(0, 1) for each in transformed(**raw, scale=1.0))
    return [q.to(x.q.dtype), k.to(x.k.dtype), v.to(x.v.dtype), g[..., 0] if x.has_head_gate else g, beta]


def _cudnn(x: Inputs, training: bool) -> Call:
    """Its backward kernels take only activated inputs. Both passes get those, so its times leave that work out."""
    family, name = ("gdn", "gated_delta_net") if x.has_head_gate else ("kda", "kimi_delta_attention")
    attend = getattr(import_module(f"cudnn.linear_attention.ops.{family}"), name)
    tokens, (batch, length) = [getattr(x, name) for name in TOKEN_INPUTS], x.q.shape[:2]
    leaves = [each.detach().requires_grad_(training) for each in _activated(x, tokens)]
    cu_seqlens = boundaries([length] * batch, x.q.device) if x.cu_seqlens is None else x.cu_seqlens
    states = {"initial_state": x.initial_state, "output_final_state": x.initial_state is not None}

    def run() -> Sequence[Tensor]:
        output, state = attend(*leaves, cu_seqlens, **states, plan_name=f"{family}_hopper_cuda")
        return output.view(x.v.shape), state

    def raw_gradients(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        raw = [each.float().requires_grad_() for each in tokens]
        return torch.autograd.grad(_activated(x, raw), raw, gradients)

    return Call(run, leaves, raw_gradients)


def _flash_kda(x: Inputs, training: bool) -> Call:
    """It has no backward pass."""
    assert x.initial_state is not None
    attend, initial = import_module("flash_kda").fwd, x.initial_state
    gate = {"A_log": x.A_log, "dt_bias": x.dt_bias.view(-1, WIDTH), "lower_bound": x.lower_bound}
    cu_seqlens = None if x.cu_seqlens is None else x.cu_seqlens.long()

    def run() -> Sequence[Tensor]:
        output, final = torch.empty_like(x.v), torch.empty_like(initial)
        states = {"initial_state": initial, "final_state": final}
        attend(x.q, x.k, x.v, x.g, x.beta, WIDTH**-0.5, output, **gate, **states, cu_seqlens=cu_seqlens)
        return output, final

    return Call(run)


def peers(trial: Callable[[Bind, Any], Trial], shape: Shape, gates: str, *, training: bool) -> list[Contender]:
    """Those that have this pass for these gates. FLA compiles for minutes for each count of heads, so some lack it."""
    contenders = []
    is_bounded = GATES[gates].lower_bound is not None
    if is_bounded or GATES[gates].by_head:
        contenders.append(Contender("cuDNN", partial(trial, _cudnn), library=libraries.CUDNN))
    if shape in FEWEST_HEADS:
        return contenders
    if is_bounded and not training:
        contenders.append(Contender("FlashKDA", partial(trial, _flash_kda), library=libraries.FLASH_KDA))
    return [*contenders, Contender("FLA", partial(trial, _fla_chunks), slow=True, library=libraries.FLA)]
