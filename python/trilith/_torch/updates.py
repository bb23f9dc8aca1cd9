"""Operators that update some of their tensors in place.

In trilith, the updated tensors are such an operator's last results. To torch it declares them, and returns the rest.
torch.compile needs those to be a fixed number of tensors, so an empty one stands for each that a call leaves out.
"""

from collections.abc import Sequence
from itertools import compress

from torch import Tensor
from torch.autograd.graph import increment_version

from trilith._torch.calls import Dispatched, call, run
from trilith._torch.operator import Fields, Operator, Results, as_tuple


def update(operator: Operator, *arguments: object) -> Results:
    """Calls such an operator, and gives those of its other results that the call asks for."""
    results = call(operator, *arguments)
    if not isinstance(results, Dispatched):
        return _bare(_note_updates(operator, arguments, as_tuple(results)))
    if results.returned is None:
        return None
    pairs = zip(as_tuple(results.returned), operator.gives(results.fields), strict=False)
    return _bare([each for each, is_given in pairs if is_given])


def run_update(operator: Operator, *arguments: object) -> Results:
    """The kernel that the dispatcher calls."""
    results = as_tuple(run(operator, *arguments))
    _note_updates(operator, arguments, results)
    return schema_results(operator, dict(zip(operator.parameters, arguments, strict=True)), results)


def schema_results(operator: Operator, fields: Fields, results: Results) -> Results:
    """What the torch op returns, from all the results of a call."""
    gives, found = operator.gives(fields)[: -len(operator.updated)], as_tuple(results)
    given = dict(zip(compress(range(len(gives)), gives), found, strict=False))
    return _bare([given[number] if number in given else found[0].new_empty(0) for number in range(len(gives))])


def _note_updates(operator: Operator, arguments: Sequence[object], results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Gives the other results. Autograd must learn of the change, in case it has saved one of the tensors."""
    others = len(results) - sum([arguments[position] is not None for position in operator.updated_positions])
    increment_version(results[others:])
    return results[:others]


def _bare(results: Sequence[Tensor]) -> Results:
    return tuple(results) if len(results) > 1 else results[0] if results else None
