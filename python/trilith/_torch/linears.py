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
        and not has_hooks(module)
        and all([type(each) in (Tensor, nn.Parameter) for each in module.parameters(recurse=False)])
    )


def has_hooks(module: nn.Module) -> bool:
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(own or modules._has_any_global_hook())  # type: ignore[no-untyped-call]


def project(x: Tensor, projections: Sequence[nn.Module], widths: tuple[int, ...] = ()) -> list[Tensor]:
    """What each of them makes of x. Those that are not plain linear layers are called, and so are all in inference.

    In training the narrow ones share a product, of which their results are slices, and each product of the backward
    pass adds to the gradient of x as it goes. If the first result is to be split into `widths`, it then comes as those
    parts, so that their gradients are never joined.
    """
    weights: dict[int, Any] = {}
    if _is_training(x):
        weights = {
            n: each.weight for n, each in enumerate(projections) if is_plain(each, nn.Linear) and each.bias is None
        }
    if len(weights) < 2:
        return [each(x) for each in projections]
    widths = widths if 0 in weights else ()
    narrow = [n for n, each in weights.items() if _is_narrow(each) and (n > 0 or not widths)]
    narrow = narrow if len(narrow) > 1 else []
    wide = [n for n in weights if n not in narrow]
    joined = [torch.cat([weights[n] for n in narrow])] if narrow else []
    operands = map(_as_under_autocast, (x, *(weights[n] for n in wide), *joined))
    products = list(_Products.apply(widths, *operands))  # type: ignore[no-untyped-call]
    parts = [products.pop(0) for _ in widths[1:]]  # The last part stays, in the place of the whole.
    slices = products.pop().split([len(weights[n]) for n in narrow], -1) if narrow else ()
    found = dict(zip((*wide, *narrow), (*products, *slices), strict=True))
    return parts + [found[n] if n in found else each(x) for n, each in enumerate(projections)]


def _is_narrow(weight: Tensor) -> bool:
    return len(weight) * _NARROW <= weight.shape[1] and len(weight) % _ALIGNMENT == 0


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
    """Of x and each weight. With `widths`, the first weight counts as its parts of so many rows."""

    @staticmethod
    def forward(context: Any, widths: tuple[int, ...], x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        context.widths = widths
        context.save_for_backward(x if any([each.requires_grad for each in weights]) else None, *weights)
        return tuple([functional.linear(x, weight) for weight in _parts(weights, widths)])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), rows = context.saved_tensors, [each.flatten(0, -2) for each in gradients]
        dx = rows[0].new_empty(rows[0].shape[0], weights[0].shape[1])
        for number, (gradient, weight) in enumerate(zip(rows, _parts(weights, context.widths), strict=True)):
            dx.addmm_(gradient, weight, beta=min(number, 1))
        count = len(context.widths) or 1
        wanted = zip([rows[:count], *([each] for each in rows[count:])], context.needs_input_grad[2:], strict=True)
        d_weights = [_weight_gradient(parts, x.flatten(0, -2)) if needed else None for parts, needed in wanted]
        return None, dx.view(*gradients[0].shape[:-1], dx.shape[1]), *d_weights


def _parts(weights: Sequence[Tensor], widths: tuple[int, ...]) -> Sequence[Tensor]:
    return (*torch.split(weights[0], list(widths)), *weights[1:]) if widths else weights


def _weight_gradient(gradients: list[Tensor], x: Tensor) -> Tensor:
    """The product of each part of the result writes its own rows."""
    if len(gradients) == 1:
        return gradients[0].T @ x
    whole, start = x.new_empty(sum([each.shape[1] for each in gradients]), x.shape[1]), 0
    for each in gradients:
        whole.narrow(0, start, each.shape[1]).addmm_(each.T, x, beta=0)
        start += each.shape[1]
    return whole
