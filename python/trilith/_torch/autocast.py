"""Autocast leaves some tensors in float32, such as weights and a norm's output, beside others that it has narrowed.

Operands that must share a dtype, and differ, are cast to autocast's. Those that agree are left as they are, and so are
gates and states, whose precision is the caller's choice.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trilith._torch.operator import Operator, Results
from trilith.dialect.fields import Tensor as TensorSpec

# The dispatcher's key for each kind of device.
KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_CAST = (torch.float16, torch.bfloat16, torch.float32)  # Autocast never touches float64.


def must_cast(operator: Operator, arguments: Sequence[object]) -> bool:
    """Eager calls under autocast ask this, so it does not bind the arguments, which takes longer than a launch."""
    dtypes = set()
    for position in _sharing_positions(operator):
        value = arguments[position]
        for each in value if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Tensor):
                dtypes.add(each.dtype)
    return len(dtypes) > 1


def cast_and_call(operator: Operator, op: Any, device_type: str, *arguments: Any) -> Results:
    given = list(arguments)
    if must_cast(operator, arguments):
        rules: list[Any] = list(operator.parameters.values())
        positions = _sharing_positions(operator)
        # A cache is too large to copy, and an update would go to the copy. So the others take its dtype.
        caches = [position for position in positions if rules[position].cache and arguments[position] is not None]
        dtype = arguments[caches[0]].dtype if caches else torch.get_autocast_dtype(device_type)
        for position in positions:
            if position not in caches:
                given[position] = _cast(arguments[position], dtype)
    key = getattr(torch._C.DispatchKey, KEYS[device_type])
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return op(*given)


def _cast(value: Tensor | list[Tensor] | None, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if value is not None and value.dtype in _CAST else value


@functools.cache
def _sharing_positions(operator: Operator) -> list[int]:
    """Of the first parameter, and of those that must have its dtype."""
    rules = enumerate(operator.parameters.values())
    return [position for position, rule in rules if position == 0 or (isinstance(rule, TensorSpec) and rule.like)]
