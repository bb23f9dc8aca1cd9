"""The functional form of an op that updates tensors in place: the same op, with those tensors as further results.

torch-mlir cannot import a result that is None. So in an exported graph a *placeholder*, which is an empty vector of
bools, stands for each such tensor that a call lacks. Inductor needs placeholders too, where the functional form would
have a single result: it takes that for the result itself, and not for a tuple.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from trilith._torch.operator import Operator
from trilith._torch.updated_views import views_in_place


def give_functional_form(operator: Operator, library: Any) -> None:
    """torch.export has two ways to write such a call, and torch-mlir can import only the older."""
    rule = partial(_functionalize, operator)
    torch.library.register_torch_dispatch(f"trilith::{operator.name}", FunctionalTensorMode, rule, lib=library)


def without_placeholders(operator: Operator, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel for the dispatcher, which is given None in their place."""

    def run(*arguments: object) -> Any:
        return kernel(*_replaced(operator, arguments, lambda each: None if _is_placeholder(each) else each))

    return run if operator.updated else kernel


def _functionalize(operator: Operator, mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    updated = [arguments[at] for at in operator.updated_positions if arguments[at] is not None]
    if torch.compiler.is_exporting() or (not updated and len(op._schema.returns) == 1):
        with mode:
            placeholder = partial(arguments[0].new_empty, 0, dtype=torch.bool)
            arguments = _replaced(operator, arguments, lambda each: placeholder() if each is None else each)
    if not torch.compiler.is_exporting():
        with views_in_place(updated):
            return mode.__torch_dispatch__(op, types, arguments, keywords)
    from torch._export import config

    settings: Any = config
    with settings.patch(enable_auto_functionalized_v2_for_export=False):
        return mode.__torch_dispatch__(op, types, arguments, keywords)


def _replaced(operator: Operator, arguments: tuple[Any, ...], change: Callable[[Any], Any]) -> tuple[Any, ...]:
    updated = operator.updated_positions
    return tuple([change(each) if position in updated else each for position, each in enumerate(arguments)])


def _is_placeholder(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool and value.shape == (0,)
