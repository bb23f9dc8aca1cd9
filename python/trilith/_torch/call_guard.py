"""Recognises a call that repeats an earlier one, in less time than it takes to write down its signature."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from trilith._runtime import Program, current_target
from trilith._torch.operator import Results

SCALARS = frozenset({type(None), bool, int, float, str})

# torch.compile's guard: one native call compares each tensor's kind, dtype, device, shape, strides and requires_grad.
_native: Any = torch._C
_TensorGuards = _native._dynamo.guards.TensorGuards
_is_nested = attrgetter("is_nested")


class CallGuard:
    """The program of a call that passed its checks. It keeps none of that call's tensors alive."""

    def __init__(self, arguments: Sequence[Any], target: str, program: Callable[..., Results]) -> None:
        self._program = program
        self._launcher: Callable[..., Results] | None = None
        self._kinds: tuple[type, ...] | None = None  # None matches no call.
        kinds = tuple(map(type, arguments))
        if not SCALARS.union((Tensor, Parameter)).issuperset(kinds):
            return
        self._kinds = kinds  # 1 and 1.0 are equal, and only one of them is a count.
        self._pick_tensors = _picker([number for number, kind in enumerate(kinds) if kind not in SCALARS])
        self._pick_scalars = _picker([number for number, kind in enumerate(kinds) if kind in SCALARS])
        self._scalars, tensors = self._pick_scalars(tuple(arguments)), self._pick_tensors(arguments)
        self._guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._requires_grad = any(each.requires_grad for each in tensors)
        self._device, self._target = tensors[0].device, target

    def inputs_of(self, arguments: tuple[Any, ...]) -> Sequence[Tensor] | None:
        """The program's inputs, if this call is like the guarded one and needs no gradient. None decides nothing."""
        if (*map(type, arguments),) != self._kinds or self._pick_scalars(arguments) != self._scalars:
            return None
        if self._requires_grad and is_grad_enabled():
            return None
        tensors = self._pick_tensors(arguments)
        if True in map(_is_nested, tensors):  # The guard would ask for its strides, and abort the process.
            return None
        return tensors if self._guards.check(*tensors) and current_target(self._device) == self._target else None

    def run(self, inputs: Sequence[Tensor]) -> Results:
        """For inputs that are known to be like the guarded call's, so that the launcher need not check them again."""
        if self._launcher and (results := self._launcher(*inputs)) is not None:
            return results
        results = self._program(*inputs)
        if isinstance(self._program, Program):
            self._launcher = self._program._specialized(inputs)
        return results


def _picker(positions: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Always gives a sequence, which `itemgetter` does only for a slice or for several positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
