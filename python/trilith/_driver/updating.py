"""The program for a call that updates states in place, wherever they lie."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trilith._driver.builder import _AdaptedProgram, compile_call
from trilith._driver.strides import is_shifted
from trilith._runtime import Program
from trilith._runtime.arguments import neighbours, set_apart, sharing
from trilith._torch.operator import Fields, Operator


class UpdatingCall(_AdaptedProgram):
    """Calls of one signature may differ in the alignment of a state, which cannot be copied as other operands are."""

    def __init__(self, operator: Operator, fields: Fields, target: str) -> None:
        operands = {name: tensor for name, tensor, _ in operator.operands(fields)}
        super().__init__(compile_call(operator, fields, target), tuple(operands), (), ())
        self._operator, self._options = operator, fields | dict.fromkeys(operands)
        self._by_shifts = {self._shifts(list(operands.values())): self._program}

    def __call__(self, *inputs: Tensor) -> Any:
        return self._program_for(inputs)(*set_apart(self._names, inputs, self._updates))

    def _specialized(self, examples: Sequence[Tensor]) -> Any:
        """A later call may have its `out` where this one has an input, so the launcher watches the addresses."""
        launcher = None if sharing(examples, self._updates) else self._program_for(examples)._specialized(examples)
        if launcher:
            launcher.keep_apart(neighbours(examples, self._updates))
        return launcher

    def _program_for(self, inputs: Sequence[Tensor]) -> Program:
        if (shifts := self._shifts(inputs)) not in self._by_shifts:
            fields = self._options | dict(zip(self._names, inputs, strict=True))
            self._by_shifts[shifts] = compile_call(self._operator, fields, self.target)
        return self._by_shifts[shifts]

    def _shifts(self, inputs: Sequence[Tensor]) -> tuple[bool, ...]:
        return tuple(is_shifted(inputs[number]) for number in self._updates)
