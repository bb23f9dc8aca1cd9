"""The program of a function, which is traced again when a call falls outside what its trace assumed."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trilith._driver.builder import _AdaptedProgram
from trilith._driver.weights import Weights
from trilith._runtime import Program, archive
from trilith._runtime.arguments import TRACED_FOR
from trilith._runtime.program import Launch

Trace: TypeAlias = Callable[[Sequence[Tensor], Weights], Program]  # from examples


class RetracingProgram(_AdaptedProgram):
    """torch treats sizes of 0 and 1 apart, so they may need traces of their own. A copy has only the main trace."""

    def __init__(
        self, function: Callable[..., Any], trace: Trace, examples: Sequence[Tensor], first: Any, weights: Weights
    ) -> None:
        super().__init__(first, first._names, (), ())
        self._function, self._trace, self._weights = function, trace, weights
        self._examples = [each.detach().to("meta") for each in examples]
        self._small: dict[object, Program] = {}  # by which sizes are 0 and 1

    def __call__(self, *inputs: Tensor) -> Any:
        return self._apply("__call__", inputs)

    def launches(self, *inputs: Tensor) -> tuple[Launch, ...]:
        return tuple(self._apply("launches", inputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._current().__reduce__()

    def _for_target(self, target: str) -> Program:
        return self._current()._for_target(target)

    def _store(self, writer: archive.Writer) -> dict[str, Any]:
        return self._current()._store(writer)

    def _apply(self, method: str, inputs: Sequence[Tensor]) -> Any:
        try:
            return getattr(self._current(inputs), method)(*inputs)
        except ValueError as error:  # The guards come before any other op.
            if not (str(error).startswith(TRACED_FOR) and self._has_new_small_size(inputs)):
                raise
        return getattr(self._for_small_sizes(inputs), method)(*inputs)

    def _current(self, inputs: Sequence[Tensor] = ()) -> Program:
        if self._weights.have_changed():
            examples = self._examples
            if len(inputs) == len(examples) and all(isinstance(each, Tensor) for each in inputs):
                examples = [example.to(each.dtype) for example, each in zip(examples, inputs, strict=True)]
            self._program, self._weights = self._traced(examples)
            self._examples, self._small = examples, {}
        return self._program

    def _for_small_sizes(self, inputs: Sequence[Tensor]) -> Program:
        key = tuple(min(size, 2) for each in inputs for size in each.shape)
        if key not in self._small:
            self._small[key], _ = self._traced([each.detach() for each in inputs])
        return self._small[key]

    def _traced(self, examples: Sequence[Tensor]) -> tuple[Program, Weights]:
        weights = Weights(self._function)
        with torch.inference_mode(False), torch._C._DisableAutocast():
            program = self._trace(examples, weights)
        weights.finish()
        return program, weights

    def _has_new_small_size(self, inputs: Sequence[Tensor]) -> bool:
        sizes = ([size for each in tensors for size in each.shape] for tensors in (inputs, self._examples))
        return any(size < 2 <= traced for size, traced in zip(*sizes, strict=True))
