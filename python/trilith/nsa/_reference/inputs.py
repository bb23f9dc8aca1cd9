"""What a layer does to its inputs, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from trilith._torch.precision import wide_type, widen


def rotate(x: Tensor, offsets: Tensor | None, cu_seqlens: Tensor | None, theta: float) -> Tensor:
    return _turn(x, _positions(x, offsets, cu_seqlens), theta)


def rotate_back(d_rotated: Tensor, offsets: Tensor | None, cu_seqlens: Tensor | None, theta: float) -> Tensor:
    return _turn(d_rotated, -_positions(d_rotated, offsets, cu_seqlens), theta)


def branch_gates(logits: Tensor) -> tuple[Tensor, ...]:
    return tuple(widen(each).sigmoid().to(logits.dtype).contiguous() for each in logits.unbind(3))


def _positions(x: Tensor, offsets: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """Rows before or after all the packed sequences count from their own start."""
    tokens = torch.arange(x.shape[1], device=x.device)
    if cu_seqlens is None:
        return tokens if offsets is None else tokens + offsets[:, None]
    segments = torch.bucketize(tokens, cu_seqlens.contiguous(), right=True)
    places = tokens - pad(cu_seqlens, (1, 0))[segments]
    return places if offsets is None else places + pad(offsets, (1, 1))[segments]


def _turn(x: Tensor, positions: Tensor, theta: float) -> Tensor:
    """In float32, an angle of a million radians would be out by several hundredths."""
    exponents = torch.arange(0, x.shape[3], 2, dtype=torch.float64, device=x.device) / x.shape[3]
    angles = positions[..., None, None] * theta**-exponents
    cos, sin = angles.cos().to(wide_type(x)), angles.sin().to(wide_type(x))
    first, second = widen(x).chunk(2, 3)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 3).to(x.dtype).contiguous()
