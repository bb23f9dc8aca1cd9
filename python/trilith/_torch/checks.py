"""Checks on a call's arguments. Every message names the argument, what was found and what is expected."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trilith.dialect import fields
from trilith.dialect.targets import find_target

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
LARGEST_INTEGER = 2**31 - 1
DTYPES = dict(zip((*fields.FLOATS, *fields.INTEGERS), (*FLOATS, *INTEGERS), strict=True))  # by the IR's names
DTYPES["i1"] = torch.bool
ELEMENTS = {dtype: name for name, dtype in DTYPES.items()}

Operand = tuple[str, Tensor, fields.Tensor]


class OrdinaryOpError(BaseException):
    """A traced function is more than trilith ops. It is no Exception, so that its own handlers let it pass."""


def mismatch(name: str, found: object, expected: object) -> str:
    return f"{name}: found {found}, expected {expected}"


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(mismatch(name, type(value).__name__, "True or False"))
    return value


def integer(name: str, value: object, least: int) -> int:
    if type(value) is int and least <= value <= LARGEST_INTEGER:  # Every call pays for this check.
        return value
    if isinstance(value, torch.SymInt):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(mismatch(name, type(value).__name__, "an integer"))
    if not least <= int(value) <= LARGEST_INTEGER:
        raise ValueError(mismatch(name, value, f"an integer from {least} to {LARGEST_INTEGER}"))
    return int(value)


def finite_number(name: str, value: object) -> float:
    if isinstance(value, torch.SymFloat | torch.SymInt):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise TypeError(mismatch(name, type(value).__name__, "a number"))
    if not -math.inf < float(value) < math.inf:
        raise ValueError(mismatch(name, value, "a finite number"))
    return float(value)


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(mismatch(name, type(value).__name__, "a tensor"))
    # In the backward pass of an autograd.Function, dynamo forbids the question. The op's fake kernel asks it too.
    if not torch.compiler.is_dynamo_compiling() and (value.layout != torch.strided or value.is_nested):
        raise TypeError(mismatch(name, "a nested tensor" if value.is_nested else value.layout, "a dense tensor"))
    return value


def factors(name: str, value: object) -> tuple[float, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(mismatch(name, type(value).__name__, "a list of numbers"))
    if not all(finite_number(name, each) > 0 for each in value):
        raise ValueError(mismatch(name, list(value), "positive numbers"))
    return tuple(map(float, value))


def _tensors(name: str, value: object) -> list[Tensor]:
    if not isinstance(value, list | tuple):
        raise TypeError(mismatch(name, type(value).__name__, "a list of tensors"))
    if not value:
        raise ValueError(mismatch(name, "an empty list", "at least one tensor"))
    return [tensor(f"{name}[{number}]", each) for number, each in enumerate(value)]


def accept(spec: fields.Field[Any], name: str, value: object) -> Any:
    """The argument for a field, if it is of the right kind. torch.compile traces this, and cannot trace `match`."""
    if isinstance(spec, fields.Tensor):
        return _tensors(name, value) if spec.many else None if value is None and spec.optional else tensor(name, value)
    if isinstance(spec, fields.Flag):
        return flag(name, value)
    if isinstance(spec, fields.Choice):
        if not isinstance(value, str) or value not in spec.options:
            raise ValueError(mismatch(name, repr(value), f"one of {', '.join(spec.options)}"))
        return value
    if isinstance(spec, fields.Length):
        return value if isinstance(value, torch.SymInt) else integer(name, value, 0)
    if value is None and spec.default is not None:
        return None
    if isinstance(spec, fields.Count):
        return integer(name, value, spec.least)
    return finite_number(name, value) if isinstance(spec, fields.Number) else factors(name, value)


def check_operands(operands: list[Operand]) -> None:
    """Checks each tensor against its rule and against those before it."""
    leader, first, _ = operands[0]
    sizes: dict[str, tuple[str, int]] = {}
    for name, value, rule in operands:
        if value.dim() != len(rule.axes):
            raise ValueError(mismatch(name, f"shape {list(value.shape)}", f"[{', '.join(rule.axis_names)}]"))
        dtypes = FLOATS if rule.elements == fields.WIDE else [DTYPES[each] for each in rule.elements]
        if value.dtype not in dtypes:
            raise TypeError(mismatch(name, value.dtype, " or ".join(map(str, dtypes))))
        if rule.like:
            other, model, _ = next((each for each in operands if each[0] == rule.like), operands[0])
            if value.dtype != model.dtype:
                raise TypeError(mismatch(name, value.dtype, f"{model.dtype} like {other}"))
        if value.device != first.device:
            raise ValueError(mismatch(name, f"device {value.device}", f"{first.device} like {leader}"))
        for axis, size in zip(rule.axes, value.shape, strict=True):
            source, known = sizes.setdefault(axis.name, (name, size))
            if size != known:
                found = f"{axis.name} {size} in shape {list(value.shape)}"
                raise ValueError(mismatch(name, found, f"{known} like {source}"))
            if axis.least > 0 and not axis.empty_in_calls and size == 0:
                raise ValueError(mismatch(name, f"{axis.name} 0 in shape {list(value.shape)}", "1 or more"))


def check_target(operands: Sequence[Operand], target: str) -> None:
    """Refuses the element types that the reference takes and this target's kernels do not."""
    has_bfloat16 = "bf16" in find_target(target).half_types
    for name, value, _ in operands:
        if value.dtype == torch.float64:
            expected = f"float16{', bfloat16' * has_bfloat16} or float32 for {target}"
            raise TypeError(mismatch(name, value.dtype, f"{expected}: only the CPU reference takes float64"))
        if value.dtype == torch.bfloat16 and not has_bfloat16:
            expected = f"float16 or float32: {target} has no bfloat16, so cast it with .to(torch.float16)"
            if others := [other for other, each, _ in operands if other != name and each.dtype == torch.bfloat16]:
                expected += f", and likewise {', '.join(others)}"
            raise TypeError(mismatch(name, value.dtype, expected))
