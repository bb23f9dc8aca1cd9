"""The gated norm in plain PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from trilith._torch.precision import wide_type


def gated_norm(
    x: Tensor,
    g: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    g_bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    eps: float,
    prenorm: bool,
    residual_in_fp32: bool,
) -> list[Tensor]:
    wide = wide_type(x)
    summed = x.to(wide) if residual is None else x.to(wide) + residual.to(wide)
    y = _normalized(summed, eps)
    y = y if weight is None else y * weight.to(wide)
    y = y if bias is None else y + bias.to(wide)
    if g is not None:
        gate = g.to(wide) if g_bias is None else g.to(wide) + g_bias.to(wide).view(g.shape[2:])
        y = y * (functional.silu(gate) if activation == "silu" else gate.sigmoid())
    y = y.to(x.dtype).contiguous()
    if not prenorm:
        return [y]
    dtype = residual.dtype if residual is not None else wide if residual_in_fp32 else x.dtype
    return [y, summed.to(dtype, copy=True).contiguous()]


def _normalized(x: Tensor, eps: float) -> Tensor:
    """Each row is measured in its largest element, so that no square overflows or vanishes."""
    tiny = torch.finfo(x.dtype).tiny
    unit = x.detach().abs().amax(-1, keepdim=True).clamp(max(math.sqrt(eps), tiny), 1 / tiny)
    scaled = x / unit
    return scaled * (scaled.square().mean(-1, keepdim=True) + (math.sqrt(eps) / unit).square() + tiny).rsqrt()
