"""Results that are computed a few rows at a time, and computed again in the backward pass instead of being kept."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

Piece: TypeAlias = tuple[slice, Sequence[Tensor]]  # some rows, and each result's values there
Pieces: TypeAlias = Callable[..., Iterable[Piece]]


def piecewise(pieces: Pieces, results: Sequence[Tensor], **arguments: Any) -> tuple[Tensor, ...]:
    """Fills in `results` along their second axis, from what `pieces(**arguments)` yields.

    Autograd keeps only the arguments, and holds one piece at a time. So no piece may use what another has computed.
    """
    tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    wanted = torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values())
    if not wanted or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return _fill(results, pieces(**arguments))
    names, options = list(tensors), {name: each for name, each in arguments.items() if name not in tensors}

    def of_tensors(*values: Tensor) -> Iterable[Piece]:
        return pieces(**dict(zip(names, values, strict=True)), **options)

    # Lists and boundaries are copied, so that the caller may change them before the backward pass.
    inputs = [each if each.is_floating_point() else each.clone() for each in tensors.values()]
    filled: tuple[Tensor, ...] = _Recomputed.apply(of_tensors, results, *inputs)  # type: ignore[no-untyped-call]
    return filled


def _fill(results: Sequence[Tensor], pieces: Iterable[Piece]) -> tuple[Tensor, ...]:
    for rows, values in pieces:
        for result, value in zip(results, values, strict=True):
            result[:, rows] = value
    return tuple(results)


class _Recomputed(torch.autograd.Function):
    """The backward pass is made of differentiable ops, so it has derivatives too."""

    @staticmethod
    def forward(context: Any, pieces: Pieces, results: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        device = inputs[0].device.type
        context.pieces = pieces
        context.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        context.save_for_backward(*inputs)
        context.set_materialize_grads(False)
        return _fill(results, pieces(*inputs))

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {number: gradient for number, gradient in enumerate(gradients) if gradient is not None}
        needed, higher = context.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(*context.autocast):
            # Views tell the inputs apart where one is the same as another, or was computed from it.
            inputs = [each.view_as(each) for each in context.saved_tensors]
            variables = [each for each, need in zip(inputs, needed, strict=True) if need]
            totals = [torch.zeros_like(each) for each in variables]
            for rows, values in context.pieces(*inputs):
                if reached := [number for number in given if values[number].requires_grad]:
                    outputs = [values[number] for number in reached]
                    # Batched gradients have no rule for a slice that takes every row.
                    upstream = [given[number].narrow(1, rows.start, rows.stop - rows.start) for number in reached]
                    terms = torch.autograd.grad(outputs, variables, upstream, create_graph=higher, allow_unused=True)
                    totals = [sum_ if term is None else sum_ + term for sum_, term in zip(totals, terms, strict=True)]
        found = iter(totals)
        return None, None, *(next(found) if need else None for need in needed)
