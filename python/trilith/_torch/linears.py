"""Several projections of one input, with fewer passes over it and over its gradient than one by one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as modules

from trilith._torch.calls import in_forward_mode

_NARROW = 8  # Reading the input bounds a product whose result is this many times narrower.
_ALIGNMENT = 8  # of a slice, in elements


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling it would do only what `kind` does with its parameters.

    LoRA, quantisation, tensor parallelism and offloading each change its class, its `forward`, its hooks or the class
    of its parameters.
    """
    return (
        type(module) is kind
        and "forward" not in vars(module)
        and not (module._forward_pre_hooks or module._forward_hooks)
        and not (module._backward_pre_hooks or module._backward_hooks)
        and not (modules._global_forward_pre_hooks or modules._global_forward_hooks)
        and not (modules._global_backward_pre_hooks or modules._global_backward_hooks)
        and all([type(each) in (Tensor, nn.Parameter) for each in module.parameters(recurse=False)])
    )


def project(x: Tensor, projections: Sequence[nn.Module]) -> list[Tensor]:
    """What each of them makes of x. Those that are not plain linear layers are called, and so are all in inference.

    In training the narrow ones share a product, of which their results are slices, and each product of the backward
    pass adds to the gradient of x as it goes.
    """
    weights: dict[int, Any] = {}
    if _is_training(x):
        weights = {
            n: each.weight for n, each in enumerate(projections) if is_plain(each, nn.Linear) and each.bias is None
        }
    found: dict[int, Tensor] = {}
    if len(weights) > 1:
        narrow = [
            n for n, each in weights.items() if len(each) * _NARROW <= x.shape[-1] and len(each) % _ALIGNMENT == 0
        ]
        narrow = narrow if len(narrow) > 1 else []
        wide = [n for n in weights if n not in narrow]
        joined = [torch.cat([weights[n] for n in narrow])] if narrow else []
        operands = map(_as_under_autocast, (x, *(weights[n] for n in wide), *joined))
        products = _Products.apply(*operands)  # type: ignore[no-untyped-call]
        slices = products[-1].split([len(weights[n]) for n in narrow], -1) if narrow else ()
        found = dict(zip((*wide, *narrow), (*products[: len(wide)], *slices), strict=True))
    return [found[n] if n in found else each(x) for n, each in enumerate(projections)]


def _is_training(x: Tensor) -> bool:
    """By plain autograd. An exporter or a transform must see the ordinary ops."""
    if torch.compiler.is_exporting() or not torch.is_grad_enabled() or type(x) not in (Tensor, nn.Parameter):
        return False
    is_transformed = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or in_forward_mode()  # type: ignore[attr-defined,no-untyped-call]
    return x.requires_grad and not is_transformed


def _as_under_autocast(x: Tensor) -> Tensor:
    is_cast = not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        context.save_for_backward(x if any([each.requires_grad for each in weights]) else None, *weights)
        return tuple([functional.linear(x, weight) for weight in weights])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), rows = context.saved_tensors, [each.flatten(0, -2) for each in gradients]
        dx = rows[0].new_empty(rows[0].shape[0], weights[0].shape[1])
        for number, (gradient, weight) in enumerate(zip(rows, weights, strict=True)):
            dx.addmm_(gradient, weight, beta=min(number, 1))
        wanted = zip(rows, context.needs_input_grad[1:], strict=True)
        d_weights = [gradient.T @ x.flatten(0, -2) if needed else None for gradient, needed in wanted]
        return dx.view(*gradients[0].shape[:-1], dx.shape[1]), *d_weights
