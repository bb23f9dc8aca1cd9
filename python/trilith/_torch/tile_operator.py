"""A program from `trilith.tile` as an op of torch's, which is how autograd, torch.compile and traces see its calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import floordiv, mod
from typing import Any

import torch
from torch import Tensor

from trilith._runtime import Program
from trilith._runtime.arguments import check_arguments, contiguous_copy, is_packed, set_apart, torch_dtype
from trilith._runtime.plan import BINARY_OPERATIONS, Argument, Plan, Slot
from trilith._torch.operator import Fields, Operator, Results, as_tuple
from trilith._torch.registration import register
from trilith.dialect.fields import Axis
from trilith.dialect.fields import Tensor as TensorSpec

_ON_SYMBOLS: dict[str, Any] = BINARY_OPERATIONS | {"minsi": torch.sym_min, "maxsi": torch.sym_max}
_ON_SYMBOLS |= {"divsi": floordiv, "remsi": mod}  # Only what is not negative is divided.


@dataclass(frozen=True, eq=False, kw_only=True)
class TileOperator(Operator):
    program: Program

    def check(self, fields: Fields) -> None:
        """The program itself compares the dynamic sizes."""
        check_arguments(self.program._plan.arguments, list(fields.values()))


TILE_OPERATORS: dict[str, TileOperator] = {}  # by name, which holds a digest of the program's IR


def tile_operator(name: str, program: Program) -> TileOperator:
    if name not in TILE_OPERATORS:
        plan, run = program._plan, partial(_run, program)
        arguments = dict(zip(_parameter_names(plan.arguments), plan.arguments, strict=True))
        updated = tuple(parameter for parameter, each in arguments.items() if each.donated)
        TILE_OPERATORS[name] = TileOperator(
            name=name,
            parameters={parameter: _rule(each) for parameter, each in arguments.items()},
            result_count=len(plan.results) + len(updated),
            allocate=partial(_allocate, plan),
            reference=lambda **fields: run(*fields.values()),
            differentiable_reference=False,
            compile=lambda *_: run,
            updated=updated,
            program=program,
        )
        register(TILE_OPERATORS[name])
    return TILE_OPERATORS[name]


def result_types(plan: Plan, shapes: Sequence[Sequence[Any]]) -> list[tuple[str, list[Any]]]:
    """The dtype and the shape of each result. A size may be a symbol, or None if it is unknown."""
    given = [*(size for shape in shapes for size in shape), None]

    def evaluate(slot: Slot) -> Any:
        if slot < len(given):
            return given[slot]
        operation, a, b, c = plan.steps[slot - len(given)]
        if operation == "constant":
            return a
        if (first := evaluate(a)) is None:
            return None
        if operation == "select":
            return evaluate(b if first else c)
        return None if (second := evaluate(b)) is None else _ON_SYMBOLS[operation](first, second)

    allocations = (plan.allocations[each.buffer - len(plan.arguments)] for each in plan.results)
    return [(dtype, list(map(evaluate, shape))) for dtype, shape in allocations]


def _parameter_names(arguments: Sequence[Argument]) -> list[str]:
    """The user's own, if a schema can hold them."""
    names = [each.name for each in arguments]
    usable = all(name.isascii() and name.isidentifier() and name != "self" for name in names)
    return names if usable else [f"argument_{number}" for number in range(len(names))]


def _rule(argument: Argument) -> TensorSpec:
    """Beside packed sequences, a trace takes a batch of 1 to be static."""
    names = [f"axis {number}" for number in range(len(argument.shape))]
    if len(names) > 2:
        names[0] = "batch"
    return TensorSpec(tuple(Axis(name, size is None) for name, size in zip(names, argument.shape, strict=True)))


def _allocate(plan: Plan, fields: Fields) -> Results:
    tensors = list(fields.values())
    types = result_types(plan, [each.shape for each in tensors])
    results = [tensors[0].new_empty(shape, dtype=torch_dtype(dtype)) for dtype, shape in types]
    return _with_updated(plan, results, tensors)


def _with_updated(plan: Plan, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> Results:
    found = (*results, *(tensor for tensor, each in zip(tensors, plan.arguments, strict=True) if each.donated))
    return found[0] if len(found) == 1 else found


def _run(program: Program, *tensors: Tensor) -> Results:
    """The kernels read each argument as it was before the call, whatever memory it shares with one that they write."""
    if not (updated := program._updates):
        return Program.__call__(program, *tensors)  # A loaded one would record the call a second time.
    given = set_apart([each.name for each in program._plan.arguments], tensors, updated)
    for number in updated:
        if not is_packed(given[number]):
            given[number] = contiguous_copy(given[number])
    results = as_tuple(Program.__call__(program, *given))
    for number in updated:
        if given[number] is not tensors[number]:
            tensors[number].detach().copy_(given[number])
    return _with_updated(program._plan, results, tensors)
