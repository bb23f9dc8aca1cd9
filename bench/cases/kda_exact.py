"""KDA's float64 result, a block of tokens at a time. The recurrence would take seconds for each check."""

from typing import Any

import torch
from torch import Tensor

from trilith.kda._reference.forward import transformed

_BLOCK = 64  # float64 has the range to undo the decay of this many of the benchmarks' gates


def attention(state: Tensor | None, **inputs: Any) -> tuple[Tensor, Tensor]:
    """The output and the final state. States are K first."""
    q, k, v, g, beta = (each.transpose(1, 2) for each in transformed(**inputs))
    state = v.new_zeros(*k.shape[:2], k.shape[3], v.shape[3]) if state is None else state.to(v.dtype)
    output = torch.empty_like(v)
    for first in range(0, v.shape[2], _BLOCK):
        rows = ..., slice(first, first + _BLOCK), slice(None)
        decays, strengths = g[rows].cumsum(2).exp(), beta[..., None][rows]
        queries, keys, undone = q[rows] * decays, k[rows] * decays, (k[rows] / decays).mT
        errors, overlaps = strengths * (v[rows] - keys @ state), (strengths * keys @ undone).tril(-1)
        updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        output[rows] = queries @ state + (queries @ undone).tril() @ updates
        state = decays[:, :, -1, :, None] * (state + undone @ updates)
    return output.transpose(1, 2), state
