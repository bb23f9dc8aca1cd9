"""The program of a function, which is traced again when a call falls outside what its trace assumed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trilith._driver.builder import _AdaptedProgram
from trilith._driver.weights import Weights
from trilith._runtime import Program, archive
from trilith._runtime.arguments import TRACED_FOR
from trilith._runtime.mixed import MixedProgram
from trilith._runtime.program import Launch

Trace: TypeAlias = Callable[[Sequence[Tensor], Weights], Program]  # from examples
Sizes: TypeAlias = tuple[tuple[int, int, int], ...]  # an input, an axis and its size, for each that is 0 or 1

_MOST_TRACES = 12  # that are tried for small sizes before a program is saved


class TracedProgram(_AdaptedProgram):
    """torch treats sizes of 0 and 1 apart, so they may need traces of their own beside the main one."""

    def __init__(self, main: Any, small: dict[Sizes, Program]) -> None:
        super().__init__(main, main._names, (), ())
        self._small = small

    def __call__(self, *inputs: Tensor) -> Any:
        return self._apply("__call__", inputs)

    def launches(self, *inputs: Tensor) -> tuple[Launch, ...]:
        return tuple(self._apply("launches", inputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedProgram, (self._program, self._small)

    def _for_target(self, target: str) -> Program:
        small = {sizes: each._for_target(target) for sizes, each in self._small.items()}
        return TracedProgram(self._program._for_target(target), small)

    def _store(self, writer: archive.Writer) -> dict[str, Any]:
        main, small = self._program._store(writer), [(key, each._store(writer)) for key, each in self._small.items()]
        return {"kind": "traces", "main": main, "small": small} if small else main

    def _apply(self, method: str, inputs: Sequence[Tensor]) -> Any:
        program, others = self._main(inputs), None
        while True:
            try:
                return getattr(program, method)(*inputs)
            except ValueError as error:  # The guards come before any other op.
                others = others or self._others(inputs)
                if not str(error).startswith(TRACED_FOR) or (other := next(others, None)) is None:
                    raise
                program = other

    def _main(self, inputs: Sequence[Tensor]) -> Program:
        return self._program

    def _others(self, inputs: Sequence[Tensor]) -> Iterator[Program]:
        for sizes, program in list(self._small.items()):
            if all(inputs[number].shape[axis] == size for number, axis, size in sizes):
                yield program


class RetracingProgram(TracedProgram):
    """It makes each trace when a call first needs it, and all of them before it is saved or copied."""

    def __init__(
        self, function: Callable[..., Any], trace: Trace, examples: Sequence[Tensor], first: Any, weights: Weights
    ) -> None:
        super().__init__(first, {})
        self._function, self._trace, self._weights = function, trace, weights
        self._examples = [each.detach().to("meta") for each in examples]
        self._tried: set[Sizes] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._complete().__reduce__()

    def _for_target(self, target: str) -> Program:
        return self._complete()._for_target(target)

    def _store(self, writer: archive.Writer) -> dict[str, Any]:
        return self._complete()._store(writer)

    def _others(self, inputs: Sequence[Tensor]) -> Iterator[Program]:
        yield from super()._others(inputs)
        if (sizes := self._small_sizes(inputs)) and sizes not in self._small:
            self._small[sizes], _ = self._traced([each.detach() for each in inputs])
            yield self._small[sizes]

    def _main(self, inputs: Sequence[Tensor]) -> Program:
        if self._weights.have_changed():
            examples = self._examples
            if len(inputs) == len(examples) and all(isinstance(each, Tensor) for each in inputs):
                examples = [example.to(each.dtype) for example, each in zip(examples, inputs, strict=True)]
            self._program, self._weights = self._traced(examples)
            self._examples, self._small, self._tried = examples, {}, set()
        return self._program

    def _complete(self) -> Program:
        mixed = _innermost(self._main(()))
        for sizes in dict.fromkeys(self._small_cases(mixed)) if isinstance(mixed, MixedProgram) else ():
            shapes = [list(each.shape) for each in self._examples]
            for number, axis, size in sizes:
                shapes[number][axis] = size
            inputs = [each.new_empty(shape) for each, shape in zip(self._examples, shapes, strict=True)]
            is_new = sizes not in self._tried and len(self._tried) < _MOST_TRACES
            if is_new and not any(_admits(each, inputs) for each in (self._program, *super()._others(inputs))):
                self._tried.add(sizes)
                with suppress(Exception):  # The function itself need not take such sizes. They stay refused.
                    self._small[sizes], _ = self._traced(inputs)
        return TracedProgram(self._program, dict(self._small))

    def _small_cases(self, mixed: MixedProgram) -> Iterator[Sizes]:
        """Dynamic axes change together if their examples have one size, and again if they have one position too."""
        groups: dict[object, list[tuple[int, int]]] = {}
        for number, (example, argument) in enumerate(zip(self._examples, mixed._wiring.arguments, strict=False)):
            for axis, size in enumerate(example.shape):
                for key in (size, (size, axis)) if argument.shape[axis] is None else ():
                    groups.setdefault(key, []).append((number, axis))
        distinct = sorted(dict.fromkeys(map(tuple, groups.values())), key=len)
        for sizes in (1,), (1, 1), (1, 1, 1), (0,), (0, 1), (0, 0):
            for chosen in itertools.permutations(distinct, len(sizes)):
                changed = {place: size for group, size in zip(chosen, sizes, strict=True) for place in group}
                yield tuple((*place, size) for place, size in sorted(changed.items()))

    def _traced(self, examples: Sequence[Tensor]) -> tuple[Program, Weights]:
        weights = Weights(self._function)
        with torch.inference_mode(False), torch._C._DisableAutocast():
            program = self._trace(examples, weights)
        weights.finish()
        return program, weights

    def _small_sizes(self, inputs: Sequence[Tensor]) -> Sizes:
        return tuple(
            (number, axis, size)
            for number, (each, example) in enumerate(zip(inputs, self._examples, strict=True))
            for axis, size in enumerate(each.shape)
            if size < 2 <= example.shape[axis]
        )


def _innermost(program: Program) -> Program:
    return _innermost(program._program) if isinstance(program, _AdaptedProgram) else program


def _admits(program: Program, inputs: Sequence[Tensor]) -> bool:
    """Whether the inputs pass its guards."""
    while isinstance(program, _AdaptedProgram):
        inputs = program._adapt(tuple(inputs))
        program = program._program
    try:
        if isinstance(program, MixedProgram):
            program._sizes(inputs, torch.device("cpu"))
    except ValueError:
        return False
    return True
