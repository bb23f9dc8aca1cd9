"""The sizes of a traced call, which may be symbols."""

from collections.abc import Iterator
from typing import Any

import torch

from trilith._torch.operator import Fields, Operator


def free_axes(example: torch.Tensor) -> set[int]:
    """All but a floating-point tensor's features, and the sizes below 2, which export always fixes."""
    has_features = example.is_floating_point() and example.dim() > 1
    return {axis for axis in range(example.dim() - has_features) if example.shape[axis] > 1}


def static_sizes(operator: Operator, fields: Fields) -> Iterator[Any]:
    """Those that are part of a compiled kernel."""
    for _, tensor, rule in operator.operands(fields):
        yield from (size for size, axis in zip(tensor.shape, rule.axes, strict=True) if not axis.dynamic)


def symbols_of(size: Any) -> set[Any]:
    return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()
