"""Checks on a call's arguments. Every message names the argument, what was found and what is expected."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trilith.dialect.targets import find_target

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
LARGEST_INTEGER = 2**31 - 1


@dataclass(frozen=True)
class Rule:
    """What a tensor argument must be. Axes of one name agree in size; tensors marked `shares_dtype` agree in dtype."""

    axes: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...] = FLOATS
    shares_dtype: bool = False
    optional: bool = False
    many: bool = False  # a list of such tensors
    either_order: bool = False  # a matrix that the kernels read in place whichever axis is contiguous
    dynamic: frozenset[str] = frozenset()  # One program serves every size of these axes.
    may_be_empty: frozenset[str] = frozenset()

    @property
    def schema(self) -> str:
        return "Tensor[]" if self.many else "Tensor?" if self.optional else "Tensor"

    def accept(self, name: str, value: object) -> Tensor | list[Tensor] | None:
        if not self.many:
            return None if value is None and self.optional else tensor(name, value)
        if not isinstance(value, list | tuple):
            raise TypeError(mismatch(name, type(value).__name__, "a list of tensors"))
        if not value:
            raise ValueError(mismatch(name, "an empty list", "at least one tensor"))
        return [tensor(f"{name}[{number}]", each) for number, each in enumerate(value)]


@dataclass(frozen=True)
class Count:
    """An integer that is part of the compiled program."""

    least: int
    optional: bool = False

    @property
    def schema(self) -> str:
        return "int?" if self.optional else "int"

    def accept(self, name: str, value: object) -> int | None:
        return None if value is None and self.optional else integer(name, value, self.least)


class Length:
    """An integer that may change from call to call, like the size of a dynamic axis."""

    schema = "SymInt"

    def accept(self, name: str, value: object) -> int | torch.SymInt:
        return value if isinstance(value, torch.SymInt) else integer(name, value, 0)


@dataclass(frozen=True)
class Scale:
    """A factor that is part of the compiled program."""

    optional: bool = True

    @property
    def schema(self) -> str:
        return "float?" if self.optional else "float"

    def accept(self, name: str, value: object) -> float | None:
        return None if value is None and self.optional else finite_number(name, value)


class Factors:
    """An optional list of positive numbers that are part of the compiled program."""

    schema = "float[]?"

    def accept(self, name: str, value: object) -> tuple[float, ...] | None:
        if value is None:
            return None
        if not isinstance(value, list | tuple):
            raise TypeError(mismatch(name, type(value).__name__, "a list of numbers"))
        if not all(finite_number(name, each) > 0 for each in value):
            raise ValueError(mismatch(name, list(value), "positive numbers"))
        return tuple(map(float, value))


class Flag:
    """A choice that is part of the compiled program."""

    schema = "bool"

    def accept(self, name: str, value: object) -> bool:
        return flag(name, value)


@dataclass(frozen=True)
class Choice:
    """One of several words, which is part of the compiled program."""

    options: tuple[str, ...]
    schema = "str"

    def accept(self, name: str, value: object) -> str:
        if not isinstance(value, str) or value not in self.options:
            raise ValueError(mismatch(name, repr(value), f"one of {', '.join(self.options)}"))
        return value


Parameter = Rule | Count | Length | Scale | Factors | Flag | Choice
Operand = tuple[str, Tensor, Rule]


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
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(mismatch(name, "a nested tensor" if value.is_nested else value.layout, "a dense tensor"))
    return value


def check_operands(operands: list[Operand]) -> None:
    """Checks each tensor against its rule and against those before it."""
    leader, first, _ = operands[0]
    sizes: dict[str, tuple[str, int]] = {}
    for name, value, rule in operands:
        if value.dim() != len(rule.axes):
            raise ValueError(mismatch(name, f"shape {list(value.shape)}", f"[{', '.join(rule.axes)}]"))
        if value.dtype not in rule.dtypes:
            raise TypeError(mismatch(name, value.dtype, " or ".join(map(str, rule.dtypes))))
        if rule.shares_dtype and value.dtype != first.dtype:
            raise TypeError(mismatch(name, value.dtype, f"{first.dtype} like {leader}"))
        if value.device != first.device:
            raise ValueError(mismatch(name, f"device {value.device}", f"{first.device} like {leader}"))
        for axis, size in zip(rule.axes, value.shape, strict=True):
            source, known = sizes.setdefault(axis, (name, size))
            if size != known:
                found = f"{axis} {size} in shape {list(value.shape)}"
                raise ValueError(mismatch(name, found, f"{known} like {source}"))
            if axis not in rule.may_be_empty and size == 0:
                raise ValueError(mismatch(name, f"{axis} 0 in shape {list(value.shape)}", "1 or more"))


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
