"""Operators that update some of their tensors in place.

Within trilith, the updated tensors are such an operator's results. To torch it declares them and returns nothing.
"""

from dataclasses import dataclass

from torch.autograd.graph import increment_version

from trilith._torch.calls import call, checked, run
from trilith._torch.operator import Operator
from trilith._torch.registration import define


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

    define(operator, operator.schema, kernel, fake)
    return operator


def update(operator: Update, *arguments: object) -> None:
    """Autograd must learn of the change, in case it has saved one of the tensors."""
    if (updated := call(operator, *arguments)) is not None:
        increment_version(updated)
