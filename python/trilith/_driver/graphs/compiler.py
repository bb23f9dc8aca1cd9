"""Compiles a graph into a program of parts, each distinct part once."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trilith._driver.graphs.calls import as_call, draws
from trilith._driver.graphs.signature import describe, lift_weights, take_updates
from trilith._driver.raising import RaiseOperators
from trilith._runtime import Program, cache, cached_program
from trilith._runtime.aten import Call
from trilith._runtime.iree_program import IreeProgram
from trilith._runtime.mixed import MixedProgram
from trilith._runtime.plan_reader import read_plan
from trilith._runtime.wiring import Step, Wiring
from trilith.dialect import torch
from trilith.dialect.definition import Value
from trilith.dialect.errors import CompileError
from trilith.dialect.function import argument_names, body_of, function_of
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import diagnostic_at, located_errors
from trilith.dialect.printing import print_module
from trilith.lowering.iree.lowering import lower_ordinary
from trilith.passes.base import PassError, run_passes
from trilith.passes.partition import Part, extract, partition, with_prerequisites
from trilith.passes.raise_patterns import RaisePatterns
from trilith.passes.rewriting import terminator


class DistinctPart(NamedTuple):
    is_composite: bool
    key: str  # its text, without locations
    module: ir.Operation  # with the locations of its first use


class SplitGraph(NamedTuple):
    text: str  # the composite stage
    given: tuple[str, ...]  # the names of the function's own arguments
    weights: tuple[Tensor, ...]  # those that the IR held, which follow them
    wiring: Wiring
    parts: list[DistinctPart | Call]


def raise_graph(module: ir.Operation) -> None:
    """Brings torch-mlir's IR to the composite stage, in which ordinary ops stay as they are."""
    with located_errors():
        run_passes(module, [RaiseOperators(), RaisePatterns()])


def split_graph(module: ir.Operation, ordinary: str) -> SplitGraph:
    """Inside `mlir_context()`. It uses the module up."""
    function = function_of(module)
    if function is None or len(function.regions[0].blocks) != 1:
        raise CompileError(diagnostic_at(module.location, "expected a public function with a body of one block"))
    try:
        given, weights = tuple(argument_names(function)), tuple(lift_weights(module))
        raise_graph(module)
        return SplitGraph(print_module(module), given, weights, *_wire(module, ordinary))
    except PassError as error:
        raise CompileError(diagnostic_at(error.location, str(error))) from None


def compile_parts(graph: SplitGraph, target: str) -> MixedProgram:
    return MixedProgram(target, graph.text, graph.wiring, [_compile(part, target) for part in graph.parts])


def _compile(part: DistinctPart | Call, target: str) -> Program | Call:
    if isinstance(part, Call):
        return part
    if part.is_composite:
        return cached_program(part.key, functools.partial(print_module, part.module), target)
    lowered = cache.fetch(("ordinary", part.key), functools.partial(_lower_for_iree, part.module))
    return IreeProgram(lowered | {"target": target})


def _lower_for_iree(module: ir.Operation) -> dict[str, Any]:
    lowered = lower_ordinary(module)
    plan = read_plan(lowered.plan)
    arguments = tuple(each._replace(dtype=dtype) for each, dtype in zip(plan.arguments, lowered.taken, strict=True))
    results = tuple(each._replace(dtype=dtype) for each, dtype in zip(plan.allocations, lowered.given, strict=True))
    return {"linalg": lowered.text, "plan": plan._replace(arguments=arguments, allocations=results).to_json()}


def _wire(module: ir.Operation, ordinary: str) -> tuple[Wiring, list[DistinctPart | Call]]:
    function, block = function_of(module), body_of(module)
    updates = take_updates(function)
    arguments = tuple(map(describe, argument_names(function), block.arguments))
    returned = terminator(block)
    results = [None if torch.is_literal(each, None) else each for each in returned.operands]
    tensors = [each for each in results if each is not None]
    for each in tensors:
        if not torch.is_tensor(each):
            raise PassError(returned, f"must return tensors, found {each.type}")
    numbers = {value: number for number, value in enumerate(block.arguments)}

    def number(value: Value) -> int:
        return numbers[torch.uncast(value)]

    positions: dict[str, int] = {}
    distinct, steps = list[DistinctPart | Call](), list[Step]()
    for part in partition(block, [*tensors, *updates.values()], draws):
        for each, inputs, outputs in _whole(part) if part.is_composite or ordinary == "iree" else _calls(part, numbers):
            position = positions.setdefault(repr(each) if isinstance(each, Call) else each.key, len(distinct))
            if position == len(distinct):
                distinct.append(each)
            steps.append(Step(position, tuple(map(number, inputs))))
            numbers |= {value: number for number, value in enumerate(outputs, len(numbers))}
    given = tuple(None if each is None else number(each) for each in results)
    updated = tuple((argument, number(value)) for argument, value in updates.items())
    return Wiring(arguments, tuple(steps), given, updated), distinct


_Steps = Iterator[tuple[DistinctPart | Call, Sequence[Value], Sequence[Value]]]  # with their inputs and outputs


def _whole(part: Part) -> _Steps:
    module = extract(part)
    yield DistinctPart(part.is_composite, module.get_asm(assume_verified=True), module), part.inputs, part.outputs


def _calls(part: Part, known: dict[Value, int]) -> _Steps:
    convert = functools.cache(as_call)
    for op in part.ops:
        for each in with_prerequisites(op, known, lambda user: map(torch.uncast, convert(user)[1])):
            yield *convert(each), list(each.results)
