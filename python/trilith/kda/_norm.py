"""The gated RMS norm, with the arguments of flash-linear-attention's."""

from torch import Tensor

from trilith._driver.operators import declare
from trilith._torch.calls import invoke
from trilith._torch.checks import mismatch, tensor
from trilith._torch.operator import Results, as_tuple
from trilith.dialect import kda
from trilith.kda._arguments import as_vector

GATED_NORM = declare(kda.GatedNorm)

_ACTIVATIONS = {"swish": "silu", "silu": "silu", "sigmoid": "sigmoid"}


def rms_norm_gated(
    x: Tensor,
    g: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    g_bias: Tensor | None = None,
) -> Results:
    """`(rms_norm(x + residual) * weight + bias) * activation(g + g_bias)` along the last axis, in the dtype of x.

    x, g and `residual` have one shape, of any rank, and `weight` and `bias` have its last size. Each has its own dtype.
    g may also group the same rows otherwise, as [B, T, H * D] does. With `g=None` there is no gate.
    `activation` is "sigmoid", or "silu", which FLA calls "swish". If x is [B, T, H, D], `g_bias` has H * D elements.

    With `prenorm` a second result is x + residual: in the dtype of `residual`, or without one in that of x, or in
    float32 if `residual_in_fp32`.
    """
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise ValueError(mismatch("activation", repr(activation), f"one of {', '.join(_ACTIVATIONS)}"))
    rank = tensor("x", x).dim()
    if isinstance(g, Tensor) and _regroups_rows(g, x):
        g = g.reshape(x.shape)
    rows = {"x": x, "g": g, "residual": residual}
    if rank != 4:
        rows = {name: _with_heads(name, each, x) for name, each in rows.items() if each is not None}
    parameters = {"weight": weight, "bias": bias, "g_bias": as_vector("g_bias", g_bias)}
    options = {"activation": _ACTIVATIONS[activation], "eps": eps, "residual_in_fp32": residual_in_fp32}
    results = as_tuple(invoke(GATED_NORM, {**rows, **parameters, **options, "prenorm": prenorm}))
    if rank != 4:
        results = tuple([each.view(x.shape) for each in results])
    return (results[0], results[1]) if prenorm else results[0]


def _regroups_rows(g: Tensor, x: Tensor) -> bool:
    """One of the same rank and width does not: it is more likely to have its axes in another order."""
    if not (g.dim() and x.dim()) or (g.dim() == x.dim() and g.shape[-1] == x.shape[-1]):
        return False
    return g.numel() == x.numel() and (x.shape[-1] == 0 or g.shape[-1] % x.shape[-1] == 0)


def _with_heads(name: str, rows: Tensor, x: Tensor) -> Tensor:
    """As [batch, length, heads, width]. A program serves one count of heads, so fewer than four axes hold none."""
    if x.dim() == 0:
        raise ValueError(mismatch("x", "shape []", "[..., width]"))
    if tensor(name, rows).shape != x.shape:
        raise ValueError(mismatch(name, f"shape {list(rows.shape)}", f"{list(x.shape)} like x"))
    if x.dim() > 4:
        return rows.flatten(0, -4)
    return rows.view(*[1] * (3 - x.dim()), *x.shape[:-1], 1, x.shape[-1])
