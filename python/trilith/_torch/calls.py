"""Running a call of an op.

A call's signature is all that its checks and its program depend on: the operator, the target, the scalars, and each
tensor's shape, strides, dtype and device. A signature that was seen before leads straight to its program,
and a call like the operator's latest one does without even that.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
)
from torch._C import _len_torch_dispatch_stack as _dispatch_mode_count
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from trilith._runtime import current_target
from trilith._runtime.overrides import ON_CHANGE
from trilith._torch.autocast import must_cast
from trilith._torch.autograd import DERIVATIVES, record
from trilith._torch.call_guard import SCALARS, CallGuard
from trilith._torch.checks import check_target
from trilith._torch.operator import Fields, Operator, Results, as_tuple

_PLAIN = frozenset({Tensor, Parameter})
_MOST_SIGNATURES = 4096  # Decoding brings a new key length at every step.

# os.environ's own store. Asking os.environ for a name that it lacks raises two exceptions, which take a microsecond.
_ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]

_guards: dict[tuple[object, ...], CallGuard] = {}  # by signature
_latest: dict[Operator, CallGuard] = {}


class Handler(NamedTuple):
    """For a subclass of Tensor that runs ops its own way."""

    call: Callable[[Operator, Fields], Results]
    flatten: Callable[[Any], Tensor]


HANDLERS: dict[type, Handler] = {}


class Dispatched(NamedTuple):
    """A call that updates tensors in place, and has gone through the dispatcher. See `updates.py`."""

    fields: Fields
    returned: Results


def call(operator: Operator, *arguments: object) -> Results:
    """Goes through torch's dispatcher only if something there needs to see the call."""
    if (
        is_dynamo_compiling()
        or _is_torch_function_mode_enabled()
        or _dispatch_mode_count()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or in_forward_mode()
    ):
        return _dispatch(operator, arguments)
    latest = _latest.get(operator)
    if latest and not (operator.check_values and _checks_values()) and (inputs := latest.inputs_of(arguments)):
        return latest.run(inputs)
    if is_grad_enabled() and operator in DERIVATIVES and _trains_kernels(operator, arguments):
        return record(operator, DERIVATIVES[operator], operator.bind(arguments))
    signature: list[object] = [operator]
    tensors: list[Tensor] = []
    try:
        plain = _describe(arguments, signature, tensors)
    except RuntimeError:  # A nested or compressed tensor has no strides.
        operator.bind(arguments)
        raise
    if plain and tensors and not (_is_any_autocast_enabled() and must_cast(operator, arguments)):
        return _run(operator, arguments, signature, tensors)
    return _dispatch(operator, arguments)


def invoke(operator: Operator, fields: Fields) -> Results:
    """`call` for a declared op, with the arguments by name. One that is left out has its default."""
    return call(operator, *{**operator.defaults, **fields}.values())


def run(operator: Operator, *arguments: object) -> Results:
    """The kernel that the dispatcher calls. A program gives a lone result bare, even where the schema has a list."""
    signature: list[object] = [operator]
    tensors: list[Tensor] = []
    _describe(arguments, signature, tensors)
    results = _run(operator, arguments, signature, tensors)
    return list(as_tuple(results)) if callable(operator.result_count) else results


def flatten(value: Tensor) -> Tensor:
    for kind, handler in HANDLERS.items():
        if isinstance(value, kind):
            return handler.flatten(value)
    return value.flatten()


def forget_calls() -> None:
    """The next call of each signature looks for its program again."""
    _guards.clear()
    _latest.clear()


ON_CHANGE.append(forget_calls)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _dispatch(operator: Operator, arguments: Sequence[object]) -> Results:
    fields = operator.bind(arguments)  # so that a wrong type gets our message, and not the dispatcher's
    results = _through_torch(operator, fields)
    return Dispatched(fields, results) if operator.updated else results


def _through_torch(operator: Operator, fields: Fields) -> Results:
    for kind, handler in HANDLERS.items():
        if any(isinstance(value, kind) for _, value, _ in operator.operands(fields)):
            return handler.call(operator, fields)
    return getattr(torch.ops.trilith, operator.name).default(*fields.values())


def _trains_kernels(operator: Operator, arguments: Sequence[Any]) -> bool:
    """Whether all that the dispatcher would do is to record the call for autograd."""
    tensors = [each for each in arguments if type(each) not in SCALARS]
    if not _PLAIN.issuperset(map(type, tensors)) or not any([each.requires_grad for each in tensors]):
        return False
    if _is_any_autocast_enabled() and must_cast(operator, arguments):
        return False
    return not tensors[0].is_meta and current_target(tensors[0].device) is not None


def _describe(arguments: Sequence[Any], signature: list[object], tensors: list[Tensor]) -> bool:
    """Fills in the two lists. False if the call needs the dispatcher."""
    plain = True
    for argument in arguments:
        kind = type(argument)
        if kind in SCALARS:
            signature += kind, argument  # 1 and 1.0 are equal as keys, and only one of them is a count.
        elif kind is Tensor or isinstance(argument, Tensor):
            signature += argument.shape, argument.stride(), argument.dtype, argument.device
            tensors.append(argument)
            if (argument.requires_grad and is_grad_enabled()) or (kind is not Tensor and kind is not Parameter):
                plain = False
        elif kind is list or kind is tuple:
            signature += list, len(argument)
            plain &= _describe(argument, signature, tensors)
        else:
            plain = False
    return plain


def _run(operator: Operator, arguments: Sequence[object], signature: list[object], tensors: list[Tensor]) -> Results:
    if tensors[0].is_meta:
        return operator.allocate(checked(operator, arguments))
    if operator.check_values and _checks_values():
        operator.check_values(checked(operator, arguments))
    target = current_target(tensors[0].device)
    if target is None:
        with torch.autocast("cpu", enabled=False):
            return operator.reference(**checked(operator, arguments))
    key = (target, *signature)
    guard = _guards.get(key)
    if guard is None:
        fields = checked(operator, arguments)
        check_target(operator.operands(fields), target)
        if _gives_nothing(operator, fields):
            return operator.allocate(fields)
        if len(_guards) >= _MOST_SIGNATURES:
            _guards.clear()
        program = operator.compile(operator, fields, target)
        guard = _guards[key] = CallGuard(arguments, target, program)
    _latest[operator] = guard
    return guard.run(tensors)


def _checks_values() -> bool:
    return _ENVIRONMENT.get(b"TRILITH_CHECK_INPUTS", b"0") not in (b"", b"0")


def checked(operator: Operator, arguments: Sequence[object]) -> Fields:
    fields = operator.bind(arguments)
    operator.check(fields)
    return fields


def _gives_nothing(operator: Operator, fields: Fields) -> bool:
    if operator.operands(fields)[0][1].numel():
        return False
    return not any(result.numel() for result in as_tuple(operator.allocate(fields)))
