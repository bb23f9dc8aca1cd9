"""Numbers that may change at every call become tensors, so that one program serves all their values.

They are filled on the device and never copied to it, which a CUDA graph could not capture.
"""

import numbers
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from trilith._torch.checks import factors, finite_number, integer, mismatch, tensor
from trilith.dialect.dspark.constants import LEAST_TEMPERATURE

Temperatures: TypeAlias = float | Sequence[float] | Tensor | None


def _as_vector(value: Tensor) -> Tensor:
    return value[None] if value.dim() == 0 else value


def temperature(name: str, value: float | Tensor, logits_name: str, logits: Tensor) -> Tensor | None:
    """One for each request, or None if all are known to be greedy."""
    if isinstance(value, Tensor):
        return value
    if finite_number(name, value) < 0:
        raise ValueError(mismatch(name, value, "0 or more"))
    if value > torch.finfo(torch.float32).max:
        raise ValueError(mismatch(name, value, "a number that float32 can hold"))
    if value < LEAST_TEMPERATURE:
        return None
    return logits.new_full(logits.shape[:1] if tensor(logits_name, logits).dim() else (0,), value, dtype=torch.float32)


def seed(value: int | Tensor | None, temperatures: Tensor | None) -> Tensor | None:
    if not (value is None or isinstance(value, Tensor)):
        if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
            raise TypeError(mismatch("seed", type(value).__name__, "an integer, a tensor or None"))
        if not -(2**63) <= value < 2**64:
            raise ValueError(mismatch("seed", value, "an integer of 64 bits"))
    if temperatures is None:
        return None
    if isinstance(value, Tensor):
        return _as_vector(value)
    signed = (int(value or 0) + 2**63) % 2**64 - 2**63
    filled = temperatures.new_full((1,), signed, dtype=torch.int64)
    return torch.randint_like(filled, 2**63 - 1) if value is None else filled


def budget(value: int | Tensor, logits: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return _as_vector(value)
    return tensor("confidence_logits", logits).new_full((1,), integer("budget", value, 0), dtype=torch.int32)


def calibration(value: float | Sequence[float], length: int) -> tuple[float, ...]:
    """These do not change from call to call, and so may be part of the program."""
    if isinstance(value, Sequence) and not value:  # To the op that would mean none.
        raise ValueError(mismatch("temperatures", "0 numbers", f"one for each of {length} positions"))
    return factors("temperatures", list(value) if isinstance(value, Sequence) else [value] * int(length))
