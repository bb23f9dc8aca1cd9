"""Calls that have no backward kernels. What they write joins autograd's graph, so that a backward pass raises there."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trilith._torch.library import TILE_PREFIX, define_op
from trilith._torch.operator import Results, as_tuple


def forward_only(name: str, forward: Callable[[], Results], inputs: Sequence[Tensor]) -> Results:
    """The results of `forward`, which depend on `inputs`."""
    refuse_transforms(name)
    return _ForwardOnly.apply(name, forward, *inputs)  # type: ignore[no-untyped-call]


def forward_only_update(
    name: str, forward: Callable[[], Results], inputs: Sequence[Tensor], updated: Sequence[Tensor]
) -> Results:
    """The same for a call that also writes to `updated`, which are among its inputs."""

    def mark(written: Tensor) -> Results:
        return forward_only(name, lambda: written, inputs)

    for each in updated:  # One at a time, since autograd allows no more if one is a view.
        mark(each)
    # Inside a Function grad mode is off, and torch.compile would take the update to be hidden from autograd.
    result = forward()
    return None if result is None else mark(result)


def refuse_transforms(name: str) -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"torch.func cannot differentiate trilith's {name} here. {_advice(name)}")


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, name: str, forward: Callable[[], Results], *inputs: Tensor) -> Results:
        results = forward()
        context.op_name, context.inputs = name, [(each.shape, each.dtype) for each in inputs]
        context.mark_dirty(*(each for each in as_tuple(results) if any(each is given for given in inputs)))
        context.mark_non_differentiable(*(each for each in as_tuple(results) if not each.is_floating_point()))
        context.set_materialize_grads(False)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # The refusal takes a gradient that did arrive, or torch.compile would be free to run it in the forward pass.
        arrived = next((each for each in gradients if each is not None), None)
        found = [
            _missing_gradient(arrived, context.op_name, *like) if needed and arrived is not None else None
            for like, needed in zip(context.inputs, context.needs_input_grad[2:], strict=True)
        ]
        return None, None, *found

    @staticmethod
    def jvp(context: Any, *tangents: Tensor | None) -> None:
        name = context.op_name
        raise NotImplementedError(f"trilith's {name} has no forward-mode derivative here. {_advice(name)}")


def _advice(name: str) -> str:
    if name.startswith(TILE_PREFIX):
        return "Give a program from trilith.tile its backward pass with a torch.autograd.Function"
    return (
        "Only the reference is differentiable: eager calls on CPU tensors, outside trilith.emulate, "
        "that update nothing in place and exchange nothing between ranks"
    )


def _refuse(gradient: Tensor, name: str, sizes: list[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError(f"trilith's {name} has no backward kernels. {_advice(name)}")


# An op, so that the error comes when a backward pass runs and not when torch.compile traces one ahead of time.
_missing_gradient = define_op(
    "_missing_gradient(Tensor gradient, str name, SymInt[] sizes, ScalarType dtype) -> Tensor",
    _refuse,
    lambda gradient, name, sizes, dtype: gradient.new_empty(sizes, dtype=dtype),
)
