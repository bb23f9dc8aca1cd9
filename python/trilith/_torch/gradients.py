"""Records a call of a compiled program for autograd.

Weights need gradients by default, even in a model that is only served. So a call succeeds even if the program cannot be
trained, and it is the backward pass that raises.
"""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.utils._pytree import tree_map_only

from trilith._runtime import Program, cache
from trilith._runtime.arguments import check_arguments, check_updated
from trilith._runtime.overrides import tuned_program
from trilith._torch.operator import as_tuple
from trilith.dialect.errors import CompileError


class CheckedKernels(Program):
    """A program of kernels alone, for a user's hands."""

    def __call__(self, *inputs: Tensor) -> Any:
        if needs_gradient(inputs):
            return run_recorded(self, inputs)
        if not self._updates:
            return super().__call__(*inputs)
        check_arguments(self._plan.arguments, inputs)
        check_updated(self._plan.arguments, inputs, self._updates)
        results = super().__call__(*inputs)
        increment_version([inputs[number] for number in self._updates])
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedKernels, (self._lowered,)


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    unpack: Any = forward_ad.unpack_dual
    if forward_ad._current_level >= 0 and any(unpack(each).tangent is not None for each in tensors):
        raise NotImplementedError("found a tensor with a tangent, but a program has no forward-mode derivative")
    return torch.is_grad_enabled() and any([getattr(each, "requires_grad", False) for each in tensors])


def run_recorded(program: Program, tensors: Sequence[Tensor], refusal: str | None = None) -> Any:
    if refusal := refusal or program._refusal:
        return _run_refusing(program, tensors, refusal)
    return program._record(_record_kernels, tensors)


def _record_kernels(program: Program, *tensors: Tensor) -> Any:
    needing = tuple([number for number, each in enumerate(tensors) if getattr(each, "requires_grad", False)])
    try:
        forward = _half(program, tensors, needing) if needing and not program._refusal else None
    except (ImportError, CompileError) as error:
        return _run_refusing(program, tensors, _uncompiled(error))
    if forward is None:
        return _run_refusing(program, tensors, program._refusal)
    return _Recorded.apply(program, forward, needing, *tensors)  # type: ignore[no-untyped-call]


class _Half(NamedTuple):
    """The forward or the backward program. `passes/differentiate.py` explains the positions."""

    program: Program | None  # None if it would give nothing new
    saved: list[int]
    differentiable: list[int]
    gradients: list[int]


def _half(program: Program, tensors: Sequence[Tensor], needing: tuple[int, ...], given: tuple[int, ...] = ()) -> _Half:
    """The backward program for the gradients of the `given` results, or with none given the forward one."""
    if (needing, given) not in program._derived:
        device = tensors[0].device if given else check_arguments(program._plan.arguments, tensors)
        key = program.ir("composite"), needing, given
        derived = cache.fetch(("derive", *key), lambda: resolve_name("trilith.lowering.training:derive")(*key))
        forward, backward, saved, _, gradients = derived
        text, count = backward if given else forward, len(program._plan.arguments) + len(program._plan.results)
        is_new = gradients if given else any(number >= count for number in saved)
        made = tuned_program(text, lambda: text, program.target, device) if is_new else None
        program._derived[needing, given] = _Half(made, *derived[2:])
    return cast(_Half, program._derived[needing, given])


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, program: Program, half: _Half, needing: tuple[int, ...], *inputs: Tensor) -> Any:
        outputs = [each.detach() for each in as_tuple((half.program or program)(*inputs))]  # as in `_NoBackward`
        results, values = outputs[: len(program._plan.results)], [*inputs, *outputs]
        context.save_for_backward(*[values[number] for number in half.saved])
        context.mark_non_differentiable(*[each for n, each in enumerate(results) if n not in half.differentiable])
        context.set_materialize_grads(False)
        context.program, context.needing = program, needing
        return results[0] if len(results) == 1 else tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found: dict[int, Tensor] = {}
        if given := {number: each for number, each in enumerate(gradients) if each is not None}:
            tensors = [*context.saved_tensors, *given.values()]
            try:
                half = _half(context.program, tensors, context.needing, tuple(given))
            except (ImportError, CompileError) as error:
                _refuse(_uncompiled(error))
            if half.program:
                twice = "it is itself a backward pass. For second derivatives, use the ops' reference on the CPU"
                found = dict(zip(half.gradients, as_tuple(_run_refusing(half.program, tensors, twice)), strict=True))
        return tuple(found.get(number - 3) for number in range(len(context.needs_input_grad)))


def _run_refusing(program: Program, tensors: Sequence[Tensor], reason: str | None) -> Any:
    """A backward pass raises: through the results, and through what the call overwrites."""
    if not needs_gradient(tensors):
        return program(*tensors)
    needing = [each for each in tensors if getattr(each, "requires_grad", False)]
    results = _NoBackward.apply(reason, lambda: program(*tensors), *needing)  # type: ignore[no-untyped-call]
    for number, sources in program._updates.items():
        wanting = [each for n, each in enumerate(tensors) if each.requires_grad and n in sources]
        written = tensors[number]
        base = written if written._base is None else written._base
        # autograd lets a parameter be written only where it does not look.
        if wanting and written.is_floating_point() and not (base.is_leaf and base.requires_grad):
            _NoBackward.apply(reason, None, written, wanting[0])  # type: ignore[no-untyped-call]
    return results


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, reason: str, run: Callable[[], Any] | None, *inputs: Tensor) -> Any:
        """With nothing to run, the first tensor has been overwritten."""
        context.reason = reason
        if run is None:
            context.mark_dirty(inputs[0])
            return inputs[0]
        return tree_map_only(Tensor, Tensor.detach, run())  # autograd would forbid writing to one that is a view.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        _refuse(context.reason)


def _uncompiled(error: Exception) -> str:
    return f"compiling its backward pass needs MLIR ({error})" if isinstance(error, ImportError) else str(error)


def _refuse(reason: str) -> NoReturn:
    raise NotImplementedError(f"the compiled program cannot give gradients: {reason}")
