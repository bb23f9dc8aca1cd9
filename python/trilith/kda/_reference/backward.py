"""KDA's gradients in plain PyTorch."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trilith._torch.precision import wide_type
from trilith.kda._reference import forward as kda

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")


def intra_backward(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    dAqk: Tensor,
    dAkk: Tensor,
    dq: Tensor,
    dk: Tensor,
    db: Tensor,
    dg: Tensor,
    cu_seqlens: Tensor | None = None,
    safe_gate: bool = False,
    output_bits: int = 0,
) -> tuple[Tensor, ...]:
    """The formulas of `kda.intra_backward`, pair by pair."""
    wide, length, chunk = wide_type(q), q.shape[1], dAqk.shape[3]
    dtypes = intra_dtypes(q, dq, dk, output_bits)
    q, k = (each.to(wide).repeat_interleave(g.shape[2] // each.shape[2], dim=2) for each in (q, k))
    results = [torch.zeros_like(each, dtype=wide, memory_format=torch.contiguous_format) for each in (dq, dk, db, dg)]
    for start, end in pairwise([0, length] if cu_seqlens is None else cu_seqlens.clamp(0, length).tolist()):
        for first in range(start, end, chunk):
            rows = slice(first, min(first + chunk, end))
            added = _within_chunk(*(each[:, rows].transpose(1, 2).to(wide) for each in (q, k, g, beta, dAqk, dAkk)))
            for result, before, each in zip(results, (dq, dk, db, dg), added, strict=True):
                result[:, rows] = before[:, rows] + each.transpose(1, 2)
    return tuple(result.to(dtype) for result, dtype in zip(results, dtypes, strict=True))


def intra_dtypes(q: Tensor, dq: Tensor, dk: Tensor, output_bits: int) -> tuple[torch.dtype, ...]:
    """`output_bits` is 16 for dq and dk in the type of q, 32 for float32, and 0 for the types that they came in."""
    chosen = {16: q.dtype, 32: torch.float32}.get(output_bits)
    return chosen or dq.dtype, chosen or dk.dtype, wide_type(q), wide_type(q)


def _within_chunk(q: Tensor, k: Tensor, g: Tensor, beta: Tensor, p: Tensor, m: Tensor) -> tuple[Tensor, ...]:
    count, beta = q.shape[2], beta[..., None]
    earlier = torch.ones(count, count, dtype=torch.bool, device=q.device).tril(-1)[..., None]
    decays = torch.where(earlier, g[:, :, :, None] - g[:, :, None], -torch.inf).exp2()
    p, m = p[..., :count].tril(), m[..., :count].tril()
    x, y = (torch.einsum("bhij,bhjd,bhijd->bhid", each, k, decays) for each in (p, m))
    z = sum(torch.einsum("bhij,bhid,bhijd->bhjd", *pair, decays) for pair in ((p, q), (m, beta * k)))
    dg = q * x + k * (beta * y - z)  # The pairs i = j add nothing to it.
    p, m = (each.diagonal(dim1=2, dim2=3)[..., None] for each in (p, m))
    x, y, z = x + p * k, y + m * k, z + p * q + m * beta * k
    return x, beta * y + z, (k * y).sum(-1), dg


def differentiable(fields: dict[str, Any]) -> list[str]:
    """The operands that get a gradient. The gate's parameters have no effect on a given gate."""
    unused = () if fields.get("activate_gate", True) else ("A_log", "dt_bias")
    return [name for name in DIFFERENTIABLE if fields.get(name) is not None and name not in unused]


def _pulled_back(function: Callable[..., Any], fields: dict[str, Any], cotangents: Any) -> list[Tensor]:
    names = differentiable(fields)
    native: Any = torch._C
    # Below a dispatch mode, such as opcheck's or a FLOP counter, the keys that torch.func needs are switched off.
    no_autocast = native.DispatchKeySet(native.DispatchKey.AutocastCPU).add(native.DispatchKey.AutocastCUDA)
    with native._ForceDispatchKeyGuard(native._dispatch_tls_local_include_set(), no_autocast):
        _, pull_back, *_ = torch.func.vjp(
            lambda *tensors: function(**fields | dict(zip(names, tensors, strict=True))),
            *(fields[name] for name in names),
        )
        return [each.contiguous() for each in pull_back(cotangents)]


def attention_backward(d_output: Tensor, d_final_state: Tensor | None, **fields: Any) -> list[Tensor]:
    cotangents = [each for each in (d_output, d_final_state) if each is not None]
    return _pulled_back(kda.attention, fields | {"output_final_state": d_final_state is not None}, cotangents)


def gate_backward(d_gates: Tensor, **fields: Any) -> list[Tensor]:
    return _pulled_back(kda.gate, fields, d_gates)
