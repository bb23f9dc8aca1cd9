"""Operators that update some of their tensors in place.

Within trilith, the updated tensors are such an operator's results. To torch it declares them and returns nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import increment_version

from trilith._frontend.calls import call, checked, run
from trilith._frontend.operator import Operator
from trilith._frontend.registration import OPERATORS

_library: Any = torch.library.Library("trilith", "FRAGMENT")  # type: ignore[no-untyped-call]


@dataclass(frozen=True, eq=False)
class Update(Operator):
    updated: tuple[str, ...] = ()  # parameters, in the order of the results

    @property
    def schema(self) -> str:
        marks = {name: f"({chr(ord('a') + number)}!)" for number, name in enumerate(self.updated)}
        parameters = (f"{each.schema}{marks.get(name, '')} {name}" for name, each in self.parameters.items())
        return f"{self.name}({', '.join(parameters)}) -> ()"


def register_update(operator: Update) -> Update:
    def kernel(*arguments: object) -> None:
        increment_version(run(operator, *arguments))

    def fake(*arguments: object) -> None:
        checked(operator, arguments)

    name = _library.define(operator.schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library._register_fake(name, fake)
    OPERATORS[getattr(torch.ops.trilith, name).default] = operator
    return operator


def update(operator: Update, *arguments: object) -> None:
    """Autograd must learn of the change, in case it has saved one of the tensors."""
    if (updated := call(operator, *arguments)) is not None:
        increment_version(updated)
