"""Offline helpers that make the scheduler's two inputs: calibration temperatures and a step curve."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trilith._torch.checks import check_operands, factors, integer, mismatch, tensor
from trilith.dialect import fields

_SAMPLES = fields.Axis("sample count")
_LOGITS, _LENGTHS = fields.Tensor((_SAMPLES, fields.Axis("length"))), fields.Tensor((_SAMPLES,), fields.INTEGERS)
_GRID = tuple(10 ** (step / 20) for step in range(-20, 21))


def fit_temperatures(
    confidence_logits: Tensor, accepted_lengths: Tensor, *, bins: int = 15, grid: Sequence[float] = _GRID
) -> Tensor:
    """Sequential temperature scaling: for each position in turn, the value that calibrates its survival best.

    Args:
        confidence_logits: [samples, length], from rounds in which every draft was verified.
        accepted_lengths: [samples], what `verify` gave for them.
        bins: how many equal ranges of survival the calibration error is summed over.
        grid: the values to try; by default 41 from 0.1 to 10. Of equally good ones the first is taken.

    Returns:
        [length] in float32, on the logits' device.
    """
    logits = "confidence_logits", tensor("confidence_logits", confidence_logits), _LOGITS
    check_operands([logits, ("accepted_lengths", tensor("accepted_lengths", accepted_lengths), _LENGTHS)])
    if not factors("grid", list(grid)):
        raise ValueError(mismatch("grid", "no number", "at least one"))
    bins, values = integer("bins", bins, 1), torch.tensor(list(grid), dtype=torch.float64)
    accepted, fitted = accepted_lengths.cpu(), []
    survival = torch.ones(len(accepted), dtype=torch.float64)
    for position, column in enumerate(confidence_logits.detach().cpu().double().T):
        trials = survival * (column / values[:, None]).sigmoid().nan_to_num(0.0)
        places, excess = (trials * bins).long().clamp(max=bins - 1), trials - (accepted > position).double()
        best = trials.new_zeros(len(values), bins).scatter_add(1, places, excess).abs().sum(1).argmin()
        survival = trials[best]
        fitted.append(values[best])
    return torch.stack(fitted).to(confidence_logits.device, torch.float32)


def measure_step_curve(
    step: Callable[[int], object],
    max_tokens: int,
    *,
    sizes: Sequence[int] | None = None,
    repeats: int = 5,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Times the target model, and gives the curve that `schedule` takes: steps a second for 0 to `max_tokens` tokens.

    Args:
        step: runs one step of the target on a batch of so many tokens.
        max_tokens: the largest batch, which is `requests * (length + 1)`.
        sizes: the batches to time besides 1 and `max_tokens`; by default the powers of two. A step's time is
            interpolated between them, since `schedule` would stop at the first edge of a staircase.
        repeats: of each size, after one call to warm up. The median counts.
        device: where the target runs, and where the curve is put.
    """
    most, repeats, device = integer("max_tokens", max_tokens, 1), integer("repeats", repeats, 1), torch.device(device)
    wanted = [2**bit for bit in range(most.bit_length())] if sizes is None else sizes
    probes = sorted({1, most, *(min(integer("sizes", size, 1), most) for size in wanted)})

    def seconds(size: int) -> float:
        start = time.perf_counter()
        step(size)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    medians = [np.median([seconds(size) for _ in range(1 + repeats)][1:]) for size in probes]
    return torch.tensor(1 / np.interp(np.arange(most + 1), probes, medians), dtype=torch.float32, device=device)
