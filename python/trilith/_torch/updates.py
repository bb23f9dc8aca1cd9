"""Operators that update some of their tensors in place.

In trilith, the updated tensors are such an operator's last results. To torch it declares them, and returns the rest.
"""

from dataclasses import dataclass

from torch.autograd.graph import increment_version

from trilith._torch.calls import call, checked, run
from trilith._torch.operator import Operator, Results, as_tuple, schema_type
from trilith._torch.registration import define


@dataclass(frozen=True, eq=False)
class Update(Operator):
    updated: tuple[str, ...] = ()  # parameters, in the order of the results

    @property
    def schema(self) -> str:
        marks = {name: f"({chr(ord('a') + number)}!)" for number, name in enumerate(self.updated)}
        parameters = (f"{schema_type(each)}{marks.get(name, '')} {name}" for name, each in self.parameters.items())
        others = ["Tensor"] * (self.count_results({}) - len(self.updated))
        return f"{self.name}({', '.join(parameters)}) -> ({', '.join(others)})"


def register_update(operator: Update) -> Update:
    def kernel(*arguments: object) -> Results:
        return _note_updates(operator, run(operator, *arguments))

    def fake(*arguments: object) -> Results:
        return _others(operator, operator.allocate(checked(operator, arguments)))

    define(operator, operator.schema, kernel, fake)
    return operator


def update(operator: Operator, *arguments: object) -> Results:
    """Calls an `Update`, and gives its other results."""
    assert isinstance(operator, Update)
    results = call(operator, *arguments)
    is_whole = results is not None and len(as_tuple(results)) == operator.result_count  # and not from the dispatcher
    return _note_updates(operator, results) if is_whole else results


def _note_updates(operator: Update, results: Results) -> Results:
    """Autograd must learn of the change, in case it has saved one of the tensors."""
    increment_version(as_tuple(results)[-len(operator.updated) :])
    return _others(operator, results)


def _others(operator: Update, results: Results) -> Results:
    others = as_tuple(results)[: -len(operator.updated)]
    return others if len(others) > 1 else others[0] if others else None
