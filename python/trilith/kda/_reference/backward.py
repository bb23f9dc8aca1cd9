"""The one stage of KDA's backward pass that is public. Autograd through the forward reference gives the rest."""

from itertools import pairwise

import torch
from torch import Tensor

from trilith._torch.precision import wide_type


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
    output_element: str = "own",
) -> tuple[Tensor, ...]:
    """The formulas of `kda.intra_backward`, pair by pair."""
    wide, length, chunk = wide_type(q), q.shape[1], dAqk.shape[3]
    chosen = {"q": q.dtype, "f32": torch.float32}.get(output_element)
    dtypes = chosen or dq.dtype, chosen or dk.dtype, wide, wide
    q, k = (each.to(wide).repeat_interleave(g.shape[2] // each.shape[2], dim=2) for each in (q, k))
    results = [torch.zeros_like(each, dtype=wide, memory_format=torch.contiguous_format) for each in (dq, dk, db, dg)]
    for start, end in pairwise([0, length] if cu_seqlens is None else cu_seqlens.clamp(0, length).tolist()):
        for first in range(start, end, chunk):
            rows = slice(first, min(first + chunk, end))
            added = _within_chunk(*(each[:, rows].transpose(1, 2).to(wide) for each in (q, k, g, beta, dAqk, dAkk)))
            for result, before, each in zip(results, (dq, dk, db, dg), added, strict=True):
                result[:, rows] = before[:, rows] + each.transpose(1, 2)
    return tuple(result.to(dtype) for result, dtype in zip(results, dtypes, strict=True))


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
