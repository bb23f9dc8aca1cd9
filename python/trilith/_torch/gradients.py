"""A program has no backward pass, and to drop a gradient in silence would spoil training unseen.

An argument that needs a gradient is refused. Weights need one by default, even in a model that is only served, so with
them a call succeeds, and it is the backward pass that raises.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from trilith._runtime import Program


class CheckedKernels(Program):
    """A program of kernels alone, for a user's hands."""

    def __call__(self, *inputs: Tensor) -> Any:
        return run_checked(super().__call__, (each.name for each in self._plan.arguments), inputs, self._updates)

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedKernels, (self._lowered,)


def run_checked(
    run: Callable[..., Any], names: Iterable[str], tensors: Sequence[Tensor], updates: Mapping[int, Iterable[int]]
) -> Any:
    """`names` are those of the first tensors, which the caller gave. The rest are weights."""
    if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
        _refuse("a tensor with a tangent")
    if not torch.is_grad_enabled() or not (needing := [each for each in tensors if getattr(each, "requires_grad", 0)]):
        return run(*tensors)
    for name, tensor in zip(names, tensors, strict=False):
        if getattr(tensor, "requires_grad", False) and not _comes_from_programs(tensor):
            _refuse(name)
    results = _NoBackward.apply(lambda: run(*tensors), *needing)  # type: ignore[no-untyped-call]
    for number, sources in updates.items():
        written, wanting = tensors[number], [tensors[each] for each in sources if tensors[each].requires_grad]
        base = written if written._base is None else written._base
        # autograd lets a parameter be written only where it does not look.
        if wanting and written.is_floating_point() and not (base.is_leaf and base.requires_grad):
            _NoBackward.apply(None, written, wanting[0])  # type: ignore[no-untyped-call]
    return results


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _refuse(name: str) -> NoReturn:
    advice = "call it under torch.no_grad(), or train with the function that it was compiled from"
    raise NotImplementedError(f"{name} needs a gradient, which a compiled program cannot give: {advice}")


def _comes_from_programs(tensor: Tensor) -> bool:
    """Whether it needs a gradient only because the weights of an earlier program do."""
    waiting: list[Any] = [tensor.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None or hasattr(node, "variable"):
            return False
        if node not in seen and not isinstance(node, _NoBackward._backward_cls):
            seen.add(node)
            waiting += [each for each, _ in node.next_functions if each is not None]
    return True


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[[], Any] | None, *weights: Tensor) -> Any:
        """With nothing to run, the first tensor has been overwritten."""
        if run is None:
            context.mark_dirty(weights[0])
            return weights[0]
        results = run()  # autograd would forbid writing to one that is a view.
        return results.detach() if isinstance(results, Tensor) else tree_map_only(Tensor, Tensor.detach, results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        _refuse("a weight")
