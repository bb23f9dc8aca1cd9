"""Collects calls into a graph, and compiles it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trilith._driver.graph import Argument, Call, Detached, Field, Graph, Input, Output, Size, Source
from trilith._driver.strides import with_strides
from trilith._runtime import Program, archive
from trilith._runtime.kernel import Kernel
from trilith._runtime.overrides import tuned_program
from trilith._runtime.program import Launch, Recorder
from trilith._torch.gradients import CheckedKernels, needs_gradient, run_recorded
from trilith._torch.operator import Fields, Operator
from trilith.dialect.fields import Length, Slices
from trilith.dialect.fields import Tensor as TensorSpec

Kept: TypeAlias = Tensor | Callable[[], Tensor]  # a tensor that a program keeps, or how to find it at each call

_COPIED = "it is a copy, which holds values computed from the weights of the original. Compile the copied module"


@dataclass
class _Input:
    name: str
    example: Tensor
    constant: bool  # The program keeps this tensor, and its caller does not pass it.
    dynamic: set[int] = field(default_factory=set)
    transposed: bool = False
    batched: bool = False
    strided: Slices | None = None
    updated: bool = False
    used: bool = False  # as an operand


class GraphBuilder:
    """Inputs are static except along the axes that an op's rules call dynamic. Constants come after all others."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._inputs: list[_Input] = []
        self._calls: list[Call] = []
        self._packed = False

    def add_input(self, name: str, example: Tensor, constant: bool = False) -> Input:
        self._inputs.append(_Input(name, example, constant))
        return Input(len(self._inputs) - 1)

    def add_call(
        self,
        operator: Operator,
        fields: Fields,
        find_tensor: Callable[[str, Tensor], Source],
        find_length: Callable[[str, Any], Size | int],
    ) -> list[Output]:
        """The two functions say where a named tensor, and a length, come from."""
        found: dict[str, Field] = {}
        for name, parameter in operator.parameters.items():
            value = fields[name]
            if value is None:
                continue
            if isinstance(parameter, TensorSpec) and parameter.many:
                sources = [find_tensor(f"{name}[{number}]", each) for number, each in enumerate(value)]
                found[name] = tuple(self._use(source, parameter) for source in sources)
            elif isinstance(parameter, TensorSpec):
                source = found[name] = self._use(find_tensor(name, value), parameter)
                if parameter.either_order and (matrix := self._input_of(source)):
                    matrix.transposed = matrix.example.stride(0) == 1 and not matrix.example.is_contiguous()
                    found["transposed"] = matrix.transposed
            elif isinstance(parameter, Length):
                length = found[name] = find_length(name, value)
                if isinstance(length, Size) and (measured := self._input_of(length.of)):
                    measured.dynamic.add(length.axis)
            else:
                found[name] = value
        self._packed |= "cu_seqlens" in found
        self._calls.append(Call(operator.name, tuple(found.items())))
        return [Output(len(self._calls) - 1, number) for number in range(operator.count_results(fields))]

    def leave_in_place(self, source: Input, rule: TensorSpec, updated: bool) -> None:
        """The program is for the example's layout, if the one op that takes it allows that."""
        self._inputs[source.number].strided, self._inputs[source.number].updated = rule.strided, updated

    def is_used(self, source: Input) -> bool:
        return self._inputs[source.number].used

    def dynamic_axes(self, source: Input) -> set[int]:
        return self._inputs[source.number].dynamic

    def compile(
        self, results: Sequence[Source], target: str, static: bool = False, kept: tuple[Kept, ...] | None = None
    ) -> Program:
        """With `kept` for its constants the program is for a user, who may call it where gradients are needed."""
        arguments = tuple(self._argument(each, static) for each in self._inputs)
        graph = Graph(self._name, arguments, tuple(self._calls), tuple(results))
        program = _compile_graph(graph, target, self._inputs[0].example.device)
        constants = tuple(each.example for each in self._inputs if each.constant)
        transposed = tuple(number for number, each in enumerate(self._inputs) if each.transposed)
        names = tuple(each.name for each in self._inputs if not each.constant)
        if kept is not None:
            program = CheckedKernels(program._lowered) if program._updates else program
            return _CompiledFunction(program, names, kept, transposed)
        return _AdaptedProgram(program, names, constants, transposed) if constants or transposed else program

    def _use(self, source: Source, rule: TensorSpec) -> Source:
        if given := self._input_of(source):
            given.dynamic |= {number for number, axis in enumerate(rule.axes) if axis.dynamic}
            given.batched |= "batch" in rule.axis_names
            given.used = True
        return source

    def _input_of(self, source: Source) -> _Input | None:
        source = source.of if isinstance(source, Detached) else source
        return self._inputs[source.number] if isinstance(source, Input) else None

    def _argument(self, given: _Input, static: bool) -> Argument:
        shape = given.example.shape
        sizes = [None if axis in given.dynamic and not static else size for axis, size in enumerate(shape)]
        if self._packed and given.batched and shape[0] == 1:
            sizes[0] = 1  # Packed sequences need a batch that is known to be 1.
        dtype = str(given.example.dtype).removeprefix("torch.")
        argument = Argument(given.name, dtype, tuple(reversed(sizes) if given.transposed else sizes))
        if given.strided:
            return with_strides(argument, given.example, given.strided, given.updated)
        return argument


def compile_call(operator: Operator, fields: Fields, target: str) -> Program:
    """The program for one call. It takes the call's tensors in order."""
    builder = GraphBuilder(operator.name)
    operands = operator.operands(fields)
    inputs = {name: builder.add_input(name, value) for name, value, _ in operands}
    for name, _, rule in operands:
        builder.leave_in_place(inputs[name], rule, name in operator.updated)

    def as_size(name: str, length: int) -> Size:
        """A program takes nothing but tensors, so a length travels as the size of an empty one."""
        carrier = torch.empty(length, 0, dtype=torch.int32, device=operands[0][1].device)
        return Size(builder.add_input(name, carrier, constant=True), 0)

    return builder.compile(builder.add_call(operator, fields, lambda name, _: inputs[name], as_size), target)


def _compile_graph(graph: Graph, target: str, device: torch.device) -> Program:
    def build() -> str:
        from trilith._driver.emit import emit  # MLIR is slow to import.

        return emit(graph)

    return tuned_program(graph, build, target, device)


class _AdaptedProgram(Program):
    """A program seen through its caller's arguments: it supplies the constants, and transposes without copying."""

    def __init__(
        self, program: Program, names: tuple[str, ...], constants: tuple[Kept, ...], transposed: tuple[int, ...]
    ) -> None:
        self._program, self._names, self._kept, self._transposed = program, names, constants, transposed

    def __call__(self, *inputs: Tensor) -> Any:
        return self._program(*self._adapt(inputs))

    def __reduce__(self) -> tuple[Any, ...]:
        with torch.enable_grad():
            given = self._constants
        constants = tuple(each if each.is_leaf else each.detach().requires_grad_() for each in given)
        refusal = self._refusal if all(each.is_leaf for each in given) else _COPIED
        return type(self), (self._program, self._names, constants, self._transposed), {"_refusal": refusal}

    def __repr__(self) -> str:
        return f"<trilith.Program ({', '.join(self._names)}) for {self.target}>"

    @property
    def target(self) -> str:
        return self._program.target

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self._program.kernels

    def ir(self, stage: str) -> str:
        return self._program.ir(stage)

    def launches(self, *inputs: Tensor) -> tuple[Launch, ...]:
        return self._program.launches(*self._adapt(inputs))

    def _for_target(self, target: str) -> Program:
        other = type(self)(self._program._for_target(target), self._names, self._kept, self._transposed)
        other._refusal = self._refusal
        return other

    def _record(self, record: Recorder, inputs: Sequence[Tensor]) -> Any:
        return self._program._record(record, self._adapt(tuple(inputs)))

    def _store(self, writer: archive.Writer) -> dict[str, Any]:
        kept = [writer.add_tensor(f"kept tensor {number}", each) for number, each in enumerate(self._constants)]
        adaptation = {"names": self._names, "constants": kept, "transposed": self._transposed, "refusal": self._refusal}
        return {"kind": "function", "program": self._program._store(writer), **adaptation}

    @cached_property
    def _updates(self) -> Mapping[int, Iterable[int]]:
        return self._program._updates

    @cached_property
    def _refusal(self) -> str | None:
        return self._program._refusal

    @property
    def _constants(self) -> tuple[Tensor, ...]:
        return tuple([each() if callable(each) else each for each in self._kept])

    def _constants_for(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._constants

    def _adapt(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        if len(inputs) != len(self._names):
            raise TypeError(f"found {len(inputs)} arguments, expected {len(self._names)} ({', '.join(self._names)})")
        adapted = [*inputs, *self._constants_for(inputs)]
        for number in self._transposed:
            matrix = adapted[number]
            if isinstance(matrix, Tensor) and matrix.dim() == 2:  # The program itself names any other fault.
                adapted[number] = matrix.t()
        return adapted


class _CompiledFunction(_AdaptedProgram):
    """One for a user's hands, which autograd can follow."""

    def __call__(self, *inputs: Tensor) -> Any:
        tensors = self._adapt(inputs)
        if needs_gradient(tensors):
            return run_recorded(self._program, tensors, self._refusal)
        return self._program(*tensors)
