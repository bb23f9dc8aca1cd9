"""The type in which the references compute."""

import torch
from torch import Tensor


def wide_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def widen(x: Tensor) -> Tensor:
    return x.to(wide_type(x))
