"""Compiles the programs of a run in many processes, so that the one which times them finds them in the caches."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from bench.case import Case, Contender, Entry
from bench.jobs import prepare
from trilith._cli.fill_cache import compile_calls
from trilith._tools.workers import Pool
from trilith._torch.operator import Fields, Operator
from trilith._torch.recording import CallRecorder
from trilith.dialect.fields import Length
from trilith.dialect.fields import Tensor as TensorSpec


class _Use(NamedTuple):
    """One of the calls that a contender makes."""

    case: Case
    contender: Contender
    number: int


def precompile(entries: Sequence[Entry], target: str, jobs: int, timeout: float) -> Iterator[tuple[str, str]]:
    """Says how each program fared. After a failure the timed process compiles for itself, and reports any fault."""
    uses = first_uses(entries, target)
    if len(uses) > 1:
        with Pool(jobs, "cuda") as pool:
            outcomes = pool.map([partial(_compile_and_load, use, target) for use in uses], timeout)
            for use, (name, failure, _) in zip(uses, outcomes, strict=True):
                news = f"not compiled ahead: {failure}" if failure else f"compiled {name}"
                yield f"{use.case.name}, {use.contender.name}", news


def first_uses(entries: Sequence[Entry], target: str) -> list[_Use]:
    """One for each program."""
    found: dict[Hashable, _Use] = {}
    for case, contender in entries:
        if contender.is_ours and case.work:
            with suppress(Exception):  # The timed process meets the same fault, and reports it.
                for number, call in enumerate(_calls_of(case, contender)):
                    found.setdefault((contender.target or target, _signature(*call)), _Use(case, contender, number))
    return list(found.values())


def _calls_of(case: Case, contender: Contender) -> list[tuple[Operator, Fields]]:
    with CallRecorder() as recorder, torch.autograd.set_multithreading_enabled(False):
        prepare(case, contender, "meta").run()
    calls: list[tuple[Operator, Fields]] = recorder.calls
    return calls


def _signature(operator: Operator, fields: Fields) -> Hashable:
    """Calls that differ only in their batch and lengths share a program."""
    options = [fields[name] for name, kind in operator.parameters.items() if not isinstance(kind, TensorSpec | Length)]
    tensors = [
        (name, x.dtype, rule.either_order and x.is_contiguous(), _static_sizes(x, rule))
        for name, x, rule in operator.operands(fields)
    ]
    return repr((operator.name, options, tensors))


def _static_sizes(x: torch.Tensor, rule: TensorSpec) -> list[int]:
    return [size for axis, size in zip(rule.axes, x.shape, strict=False) if not axis.dynamic]


def _compile_and_load(use: _Use, target: str) -> str:
    """Loading has the driver assemble the PTX, which it keeps in a cache of its own."""
    operator, _ = call = _calls_of(use.case, use.contender)[use.number]
    for program in compile_calls([call], use.contender.target or target):
        program._launcher(torch.device("cuda", torch.cuda.current_device()))
    return operator.name
