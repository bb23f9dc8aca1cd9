"""Records a call of an op for the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trilith._runtime import current_target, emulate, target
from trilith._torch.call_guard import SCALARS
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
        saved: list[Tensor] = []
        context.kept = _map_leaves(kept, Tensor, lambda tensor: _save(tensor, saved))
        # Only tensors saved this way are freed after the pass, checked for writes, and seen by checkpointing.
        context.save_for_backward(*saved)
        context.derivative, context.names, context.device = derivative, names, inputs[0].device
        context.target = _target_of(context.device)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(each for each in as_tuple(results) if not each.is_floating_point()))
        return results

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found: Gradients = {}
        if any(gradient is not None for gradient in gradients):
            kept = _map_leaves(context.kept, _Saved, context.saved_tensors.__getitem__)
            with _on_target(context.target, context.device):
                found = context.derivative.backward(kept, *gradients)
        return None, None, None, *map(found.get, context.names)


class _Saved(int):
    """A tensor's place among those that autograd has saved."""


def _save(tensor: Tensor, saved: list[Tensor]) -> _Saved:
    saved.append(tensor)
    return _Saved(len(saved) - 1)


def _map_leaves(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """torch's pytrees would take longer than the rest of a call."""
    if type(tree) is dict:
        pairs = tree.items()
        return {name: each if type(each) in SCALARS else _map_leaves(each, kind, function) for name, each in pairs}
    if type(tree) in (list, tuple):
        return type(tree)([_map_leaves(each, kind, function) for each in tree])
    return function(tree) if isinstance(tree, kind) else tree


def _target_of(device: torch.device) -> str | None:
    return None if device.type == "meta" else current_target(device)


def _on_target(name: str | None, device: torch.device) -> AbstractContextManager[object]:
    """The backward pass may start after the block that chose the forward's target has ended."""
    if name is None or name == _target_of(device):
        return nullcontext()
    return emulate(name) if device.type == "cpu" else target(name)
