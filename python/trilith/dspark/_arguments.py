"""Numbers that may change at every call become tensors, so that one program serves all their values.

They are filled on the device and never copied to it, which a CUDA graph could not capture.
"""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trilith._torch.checks import INTEGERS, factors, finite_number, integer, mismatch, tensor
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


def noise(
    value: int | Tensor | None, positions: Tensor | None, temperatures: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The operands `seed`, `seeds` and `positions`."""
    found = _seed(value, temperatures)
    if found is None or temperatures is None:
        return None, None, None
    # In a batch of one both kinds give the same noise. It takes the kind whose program the other batches likely have.
    may_be_each = isinstance(value, Tensor) and found.dtype in INTEGERS and _length(found) == _length(temperatures)
    is_each = may_be_each and (_length(found) != 1 or positions is not None)
    return (None, found, positions) if is_each else (found, None, positions)


def _length(vector: Tensor) -> int:
    """Of a traced tensor, the example's: a question about its symbol would tie the program to one batch size."""
    length: Any = vector.shape[0] if vector.dim() else 0
    return length if torch.compiler.is_dynamo_compiling() or isinstance(length, int) else length.node.hint  # type: ignore[no-any-return]


def filters(
    top_k: int | Tensor | None, top_p: float | Tensor | None, min_p: float | Tensor | None, temperatures: Tensor | None
) -> list[Tensor | None]:
    """Each with a value for each request, or None if it is known to drop nothing."""
    if not (top_k is None or isinstance(top_k, Tensor)):
        top_k = top_k if integer("top_k", top_k, -1) > 0 else None
    values = top_k, _share("top_p", top_p, neutral=1), _share("min_p", min_p, neutral=0)
    if temperatures is None:
        return [None] * len(values)
    return [
        each if each is None or isinstance(each, Tensor) else torch.full_like(temperatures, each, dtype=dtype)
        for each, dtype in zip(values, (torch.int32, torch.float32, torch.float32), strict=True)
    ]


def _share(name: str, value: float | Tensor | None, neutral: int) -> float | Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not 0 <= finite_number(name, value) <= 1:
        raise ValueError(mismatch(name, value, "a number from 0 to 1"))
    return None if value == neutral else value


def _seed(value: int | Tensor | None, temperatures: Tensor | None) -> Tensor | None:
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
