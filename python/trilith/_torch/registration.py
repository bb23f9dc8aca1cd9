"""The operators as `torch.ops.trilith.*`, which is how autograd, torch.compile and torch.export see them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from trilith._runtime import current_target
from trilith._torch import autocast
from trilith._torch.autograd import DERIVATIVES, record
from trilith._torch.calls import checked, in_forward_mode, run
from trilith._torch.forward_only import forward_only, forward_only_update, refuse_transforms
from trilith._torch.functional import give_functional_form, without_placeholders
from trilith._torch.library import LIBRARY, define_op
from trilith._torch.operator import Operator, Results
from trilith._torch.updates import run_update, schema_results

OPERATORS: dict[object, Operator] = {}  # by the torch op that stands for each


def register(operator: Operator) -> Operator:
    """Gives the dispatcher all that it needs of an operator."""

    def fake(*arguments: object) -> Results:
        results = operator.allocate(fields := checked(operator, arguments))
        return schema_results(operator, fields, results) if operator.updated else results

    plain = partial(without_placeholders, operator)
    op = define_op(operator.schema, plain(partial(run_update if operator.updated else run, operator)), plain(fake))
    LIBRARY.impl(operator.name, plain(partial(_differentiate, operator, op)), "Autograd")
    for device_type, key in autocast.KEYS.items():
        LIBRARY.impl(operator.name, plain(partial(autocast.cast_and_call, operator, op, device_type)), key)
    if operator.updated:
        give_functional_form(operator, LIBRARY)
    OPERATORS[op] = operator
    return operator


def _differentiate(operator: Operator, op: Any, *arguments: object) -> Results:
    def forward() -> Results:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    fields = operator.bind(arguments)
    tensors = [value for _, value, _ in operator.operands(fields)]
    wanted = in_forward_mode() or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
    if not wanted:
        return forward()
    if operator.updated:
        return forward_only_update(operator.name, forward, tensors, operator.updated_tensors(fields))
    if operator.differentiable_reference and _runs_the_reference(tensors):
        return run(operator, *arguments)
    if operator in DERIVATIVES:
        refuse_transforms(operator.name)
        return record(operator, DERIVATIVES[operator], fields)
    return forward_only(operator.name, forward, tensors)


def _runs_the_reference(tensors: list[Tensor]) -> bool:
    """Whether autograd can follow the reference's own ops. A trace must keep the op whole."""
    real = all(type(each) in (Tensor, Parameter) and each.is_cpu for each in tensors)
    traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return real and not traced and current_target(tensors[0].device) is None
