"""Records a call of an op for the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from trilith._runtime import current_target, emulate, target
from trilith._torch.operator import Fields, Operator, Results, as_tuple

Gradients: TypeAlias = dict[str, Tensor]  # by operand name; an operand that is left out has none


@dataclass(frozen=True)
class Derivative:
    forward: Callable[[Fields], tuple[Results, Fields]]  # the op's results, and what `backward` needs
    backward: Callable[..., Gradients]  # takes that, and each result's gradient or None


DERIVATIVES: dict[Operator, Derivative] = {}


def record(operator: Operator, derivative: Derivative, fields: Fields) -> Results:
    names, tensors, _ = zip(*operator.operands(fields), strict=True)
    return _Recorded.apply(derivative, fields, names, *tensors)  # type: ignore[no-untyped-call]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, derivative: Derivative, fields: Fields, names: tuple[str, ...], *inputs: Tensor
    ) -> Results:
        with torch._C._AutoDispatchBelowAutograd():
            results, kept = derivative.forward(fields)
        leaves, context.structure = tree_flatten(kept)
        # Only tensors saved this way are freed after the pass, checked for writes, and seen by checkpointing.
        context.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        context.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        context.derivative, context.names, context.device = derivative, names, inputs[0].device
        context.target = _target_of(context.device)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(each for each in as_tuple(results) if not each.is_floating_point()))
        return results

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found: Gradients = {}
        if any(gradient is not None for gradient in gradients):
            pairs = zip(context.saved_tensors, context.others, strict=True)
            kept = tree_unflatten([other if tensor is None else tensor for tensor, other in pairs], context.structure)
            with _on_target(context.target, context.device):
                found = context.derivative.backward(kept, *gradients)
        return None, None, None, *map(found.get, context.names)


def _target_of(device: torch.device) -> str | None:
    return None if device.type == "meta" else current_target(device)


def _on_target(name: str | None, device: torch.device) -> AbstractContextManager[object]:
    """The backward pass may start after the block that chose the forward's target has ended."""
    if name is None or name == _target_of(device):
        return nullcontext()
    return emulate(name) if device.type == "cpu" else target(name)
