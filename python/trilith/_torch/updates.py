"""Operators that update some of their tensors in place.

In trilith, the updated tensors are such an operator's last results. To torch it declares them, and returns the rest.
"""

from torch import Tensor
from torch.autograd.graph import increment_version

from trilith._torch.calls import call, run
from trilith._torch.operator import Operator, Results, as_tuple


def update(operator: Operator, *arguments: object) -> Results:
    """Calls such an operator, and gives its other results."""
    results = call(operator, *arguments)
    is_whole = results is not None and len(found := as_tuple(results)) == operator.result_count  # not the dispatcher's
    return _note_updates(operator, found) if is_whole else results


def run_update(operator: Operator, *arguments: object) -> Results:
    """The kernel that the dispatcher calls."""
    return _note_updates(operator, as_tuple(run(operator, *arguments)))


def _note_updates(operator: Operator, results: tuple[Tensor, ...]) -> Results:
    """Autograd must learn of the change, in case it has saved one of the tensors."""
    increment_version(results[-len(operator.updated) :])
    return other_results(operator, results)


def other_results(operator: Operator, results: Results) -> Results:
    others = as_tuple(results)[: -len(operator.updated)]
    return others if len(others) > 1 else others[0] if others else None
