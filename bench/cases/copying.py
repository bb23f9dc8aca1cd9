"""A copy as a contender, for the ops that memory bounds."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bench.case import Contender, Trial
from bench.cases.kda_problem import error


def copy_of(moved: int) -> Contender:
    """It reads half of that many bytes, and writes as many. The case's inputs must start with a tensor."""
    return Contender("copy", partial(_copy, moved), is_variant=True)


def _copy(moved: int, inputs: Sequence[Tensor]) -> Trial:
    source = torch.randn(moved // 2 // inputs[0].element_size(), dtype=inputs[0].dtype, device=inputs[0].device)
    return Trial(source.clone, lambda found: {"copy": error(found, found, source, 0)})
