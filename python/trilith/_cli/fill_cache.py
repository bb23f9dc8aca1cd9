"""`trilith compile --shapes`: runs calls on meta tensors, and compiles the programs that real ones would need."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trilith._cli.files import read_input
from trilith._cli.pass_names import UsageError
from trilith._cli.shapes import Entry, read_shapes
from trilith._runtime import cache, current_target
from trilith._runtime.overrides import overriding
from trilith._runtime.program import Program, programs_in_use
from trilith._torch.checks import check_target
from trilith._torch.operator import Fields, Operator
from trilith._torch.recording import CallRecorder
from trilith.dialect.targets import TARGETS


def fill_cache(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    """Gives the exit status. Every entry is checked before the first is compiled."""
    given = {name for name, value in vars(arguments).items() if value != parser.get_default(name)}
    if others := given - {"shapes", "target"}:
        raise UsageError(f"--shapes: found {', '.join(sorted(others))} beside it, expected --target alone")
    target = arguments.target
    if target is None and not torch.cuda.is_available():
        raise UsageError(f"there is no GPU, so --target is needed: one of {', '.join(TARGETS)}")
    data, filename = read_input(arguments.shapes)
    cache.require_writable()
    try:
        target = target or str(current_target(torch.device("cuda")))
        for entry, calls in [(entry, calls_of(entry, target)) for entry in read_shapes(data)]:
            with _blaming(entry):
                count = sum(len(program.kernels) for program in compile_calls(calls, target))
            print(f"{entry.name}: {count} more kernel{'s' * (count != 1)} for {target}", flush=True)
    except ValueError as error:
        print(f"{filename}: error: {error}", file=sys.stderr)
        return 1
    return 0


def calls_of(entry: Entry, target: str) -> list[tuple[Operator, Fields]]:
    with _blaming(entry), CallRecorder() as recorder, torch.autograd.set_multithreading_enabled(False):
        results = entry.function(**entry.arguments)
        if entry.backward:
            _differentiate(results, entry.arguments)
        for operator, fields in recorder.calls:
            check_target(operator.operands(fields), target)
    calls: list[tuple[Operator, Fields]] = recorder.calls
    return calls


def compile_calls(calls: list[tuple[Operator, Fields]], target: str) -> list[Program]:
    """The programs that these calls need, and no earlier one did. Their machine code waits for `kernels`."""
    known = len(programs_in_use())
    # Meta tensors would go without the schedules that `trilith tune` has found for this machine's GPU.
    with overriding(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        for operator, fields in calls:
            operator.compile(operator, fields, target)
    return programs_in_use()[known:]


def _differentiate(results: object, arguments: object) -> None:
    """The backward program depends on which results have a gradient, so each choice is made."""
    outputs, inputs = (
        [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]
        for tree in (results, arguments)
    )
    if not outputs:
        raise ValueError("backward: found true, expected false, since no result has a gradient")
    for count in range(1, len(outputs) + 1):
        for chosen in combinations(outputs, count):
            upstream = [torch.empty_like(each) for each in chosen]
            torch.autograd.grad(chosen, inputs, upstream, retain_graph=True, allow_unused=True)


@contextmanager
def _blaming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(f"{entry.name}: {error}") from None
