"""How a kernel's results are judged against the float64 reference."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCES = {torch.float16: 0.005, torch.bfloat16: 0.005, torch.float32: 1e-5}
GRADIENT_TOLERANCES = {dtype: 2 * tolerance for dtype, tolerance in TOLERANCES.items()}


class Error(NamedTuple):
    """One comparison with the float64 reference."""

    found: float
    tolerance: float

    @property
    def passes(self) -> bool:
        return self.found <= self.tolerance  # which a NaN never is


def relative_error(found: Tensor, expected: Tensor) -> float:
    """RMS(difference) / RMS(expected). Infinities must match, and a NaN makes the error infinite."""
    found, expected = found.detach().double(), expected.detach().double()
    finite = expected.isfinite()
    if found.shape != expected.shape or not torch.where(finite, found.isfinite(), found == expected).all():
        return math.inf
    difference = float(torch.where(finite, found - expected, 0).norm())
    size = float(torch.where(finite, expected, 0).norm())
    if size == 0:
        return math.inf if difference else 0.0
    return difference / size
