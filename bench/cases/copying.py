"""A copy as a contender, for the ops that memory bounds."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from bench.case import Contender, Error, Trial


def copy_of(moved: int) -> Contender:
    """It reads half of that many bytes, and writes as many. The case's inputs must start with a tensor."""
    return Contender("copy", partial(_copy, moved), is_variant=True)


def _copy(moved: int, inputs: object) -> Trial:
    like = tree_leaves(inputs)[0]
    source = torch.randn(moved // 2 // like.element_size(), dtype=like.dtype, device=like.device)
    return Trial(source.clone, lambda found: {"copy": Error(float(not torch.equal(found, source)), 0)})
