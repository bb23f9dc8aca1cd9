"""The gradients of NSA's primitives, by the formulas that the kernels use.

Eager calls let autograd follow the forward reference. These serve traced graphs, which keep each op whole.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from trilith._torch.precision import wide_type, widen
from trilith.nsa._reference.chunks import spans
from trilith.nsa._reference.forward import probabilities, scale_of
from trilith.nsa._reference.views import View


def branch_backward(
    views: Callable[..., Iterable[View]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention: Tensor,
    lse: Tensor,
    d_output: Tensor,
    d_lse: Tensor | None = None,
    gate: Tensor | None = None,
    dq_addend: Tensor | None = None,
    dk_addend: Tensor | None = None,
    dv_addend: Tensor | None = None,
    scale: float | None = None,
    **visibility: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dq, dk, dv and the gate's gradient. `visibility` is the rest of the arguments of `views`."""
    d_gate = (widen(d_output) * widen(attention)).sum(-1)
    factor = torch.ones_like(d_gate) if gate is None else gate.to(d_gate.dtype)
    delta = factor * d_gate - (0 if d_lse is None else d_lse)
    groups = (k.shape[2], q.shape[2] // k.shape[2])
    queries, d_attention, delta = (
        torch.unflatten(each, 2, groups) for each in (widen(q), factor[..., None] * widen(d_output), delta)
    )
    dq, dk, dv = (_start(*pair) for pair in ((q, dq_addend), (k, dk_addend), (v, dv_addend)))
    for view in views(q, k, **visibility):
        rows, keys = view.rows, view.keys
        weights = probabilities(q, k, lse, scale, view)
        d_weights = torch.einsum("bihgd,bjhd->bhgij", d_attention[:, rows], widen(v[:, keys]))
        d_logits = weights * (d_weights - delta[:, rows].permute(0, 2, 3, 1)[..., None]) * scale_of(q, scale)
        dq[:, rows] += torch.einsum("bhgij,bjhd->bihgd", d_logits, widen(k[:, keys])).flatten(2, 3)
        dk[:, keys] += torch.einsum("bhgij,bihgd->bjhd", d_logits, queries[:, rows])
        dv[:, keys] += torch.einsum("bhgij,bihgd->bjhd", weights, d_attention[:, rows])
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), d_gate.to((lse if gate is None else gate).dtype).contiguous()


def compress_backward(
    x: Tensor, d_pooled: Tensor, block_size: int, cu_seqlens: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    dx, first = _start(x, addend), 0
    for span in spans(cu_seqlens, x.shape[1]):
        blocks = torch.arange(len(span), device=x.device) // block_size
        lengths = (len(span) - blocks * block_size).clamp(max=block_size)
        dx[:, span.start : span.stop] += widen(d_pooled[:, first + blocks]) / lengths[:, None, None]
        first += -(-len(span) // block_size)
    return dx.to(x.dtype)


def gate_backward(branch: Tensor, gate: Tensor, d_output: Tensor) -> tuple[Tensor, Tensor]:
    d_branch, d_gate = widen(d_output) * gate[..., None], (widen(d_output) * widen(branch)).sum(-1)
    return d_branch.to(branch.dtype).contiguous(), d_gate.to(gate.dtype).contiguous()


def _start(like: Tensor, addend: Tensor | None) -> Tensor:
    total = like.new_zeros(like.shape, dtype=wide_type(like))
    return total if addend is None else total + addend
