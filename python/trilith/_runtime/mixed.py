"""A program made of parts: trilith's kernels for a graph's composite ops, and PyTorch's ops or IREE's for the rest."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from trilith._runtime import archive
from trilith._runtime.arguments import (
    allocations,
    check_arguments,
    check_device,
    check_updated,
    is_packed,
    results_among,
)
from trilith._runtime.aten import Call
from trilith._runtime.iree_program import IreeProgram
from trilith._runtime.kernel import Kernel
from trilith._runtime.program import UPDATES_IN_PLACE, Launch, Program, Recorder
from trilith._runtime.wiring import Dataflow, Part, Task, Wiring

_Bound: TypeAlias = tuple[Callable[..., Any], tuple[int, ...], range, tuple[int, ...]]  # a task, with its function

_SEPARATOR = "// -----\n"
_MOST_SIGNATURES = 256
_META = torch.device("meta")
_FROM_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class UnknownLaunchesError(ValueError):
    """The sizes that a kernel is given depend on a tensor's values."""


class MixedProgram(Program):
    """Runs its steps in turn, on the inputs' device, and lets each tensor go after its last use.

    The checks of a call, and all arithmetic on its sizes, are done once for each set of shapes.
    """

    def __init__(self, target: str, graph: str, wiring: Wiring, parts: Sequence[Part]) -> None:
        self._target, self._graph, self._wiring, self._parts = target, graph, wiring, tuple(parts)
        self._programs = [part for part in parts if not isinstance(part, Call | IreeProgram)]
        dataflow = Dataflow(wiring, parts)
        self._tasks, self._updates = dataflow.tasks(), dataflow.sources()
        self._refusal = UPDATES_IN_PLACE if wiring.updates else None
        if any(isinstance(part, IreeProgram) for part in parts):
            self._refusal = 'IREE runs its ordinary ops. Compile it with ordinary="torch"'
        self._bound: dict[object, tuple[list[_Bound], list[_Bound]]] = {}
        self._prepared: dict[object, tuple[list[Any], list[_Bound]]] = {}  # by signature

    def __call__(self, *inputs: Tensor, _record: Recorder | None = None) -> Any:
        sizes, tasks = self._prepare(inputs)
        values = [*inputs, *sizes]
        if self._wiring.updates:
            check_updated(self._wiring.arguments, inputs, self._updates)
        with torch._C._DisableAutocast():  # The graph states its own types.
            _run(self._bind(inputs[0].device, _record)[1] if _record else tasks, values)
            for argument, value in self._wiring.updates:
                if values[value].is_set_to(inputs[argument]):
                    increment_version(inputs[argument])
                else:
                    inputs[argument].copy_(_apart(values[value], inputs[argument]))
        results = [None if value is None else values[value] for value in self._wiring.results]
        return results[0] if len(results) == 1 else tuple(results)

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedProgram, (self._target, self._graph, self._wiring, self._parts)

    def __repr__(self) -> str:
        return f"<trilith.Program ({', '.join(each.name for each in self._wiring.arguments)}) for {self._target}>"

    def ir(self, stage: str) -> str:
        """The composite stage is the whole graph. Each later one has a module for each distinct part of kernels."""
        if stage == "composite":
            return self._graph
        if stage not in (later := ("tile", "scheduled", "simt", "llvm")):
            raise ValueError(f"stage: found {stage!r}, expected one of composite, {', '.join(later)}")
        return _SEPARATOR.join(part.ir(stage) for part in self._programs)

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(dict.fromkeys(kernel for part in self._programs for kernel in part.kernels))

    def launches(self, *inputs: Tensor) -> tuple[Launch, ...]:
        """Those of trilith's kernels. Buffers have the names that their part gives them."""
        if any(isinstance(each, Tensor) and each.is_meta for each in inputs):  # The weights need not be.
            inputs = tuple(each.to(_META) if isinstance(each, Tensor) else each for each in inputs)
        device = check_arguments(self._wiring.arguments, inputs)
        launches: list[Launch] = []

        def pretend(part: Part, *operands: Any) -> Any:
            if isinstance(part, Call):
                return _on_meta(part, operands)
            hollow = [torch.empty((), dtype=each.dtype, device=device).expand(each.shape) for each in operands]
            launches.extend(part.launches(*hollow))
            plan, slots = part._plan, part._evaluate(hollow, device)
            given = [torch.empty(each.shape, dtype=each.dtype, device=_META) for each in operands]
            return results_among([*given, *allocations(plan, slots, _META)], plan, slots)

        values = [*(each.detach().to(_META) for each in inputs), *self._sizes(inputs, device)]
        last = max(
            (n for n, task in enumerate(self._tasks) if not isinstance(self._parts[task.part], Call)), default=-1
        )
        tasks = [each for each in self._tasks[: last + 1] if not each.on_sizes]
        _run([(partial(pretend, self._parts[each.part]), each.inputs, each.outputs, ()) for each in tasks], values)
        return tuple(launches)

    def _record(self, record: Recorder, inputs: Sequence[Tensor]) -> Any:
        return self(*inputs, _record=record)

    def _prepare(self, inputs: Sequence[Tensor]) -> tuple[list[Any], list[_Bound]]:
        """The values after the arguments, with all sizes filled in, and the tasks that remain."""
        try:
            signature = tuple([(each.shape, each.dtype, each.device, each.layout) for each in inputs])
            return self._prepared[signature]
        except (AttributeError, RuntimeError, TypeError, KeyError):  # The checks say what it is, if not a tensor.
            pass
        device = check_arguments(self._wiring.arguments, inputs)
        check_device(self._wiring.arguments, device)
        if len(self._prepared) >= _MOST_SIGNATURES:
            self._prepared.clear()
        prepared = self._prepared[signature] = self._sizes(inputs, device), self._bind(device)[1]
        return prepared

    def _sizes(self, inputs: Sequence[Tensor], device: torch.device) -> list[Any]:
        values = [*inputs, *(None for task in self._tasks for _ in task.outputs)]
        _run(self._bind(device)[0], values)
        return values[len(inputs) :]

    def _bind(self, device: torch.device, record: Recorder | None = None) -> tuple[list[_Bound], list[_Bound]]:
        """The tasks on sizes, and the others. None that is recorded overwrites a tensor, which autograd may hold."""
        if (device, record) not in self._bound:
            functions = [part.bind(device) if isinstance(part, Call | IreeProgram) else part for part in self._parts]
            bound: tuple[list[_Bound], list[_Bound]] = [], []
            for task in self._tasks:
                function: Any = functions[task.part]
                if record and isinstance(function, Program):
                    copying = task._replace(writes=dict.fromkeys(task.writes, True))
                    function = partial(self._overwrite, partial(record, function), copying)
                elif task.writes and isinstance(call := self._parts[task.part], Call):
                    function = function if record else partial(self._write, function, call.bind_in_place(), task)
                elif task.writes:
                    function = partial(self._overwrite, function, task)
                bound[not task.on_sizes].append((function, task.inputs, task.outputs, task.dead))
            self._bound[device, record] = bound
        return self._bound[device, record]

    def _write(self, copying: Callable[..., Any], in_place: Callable[..., Any], task: Task, *given: Any) -> Any:
        """The elements of a view, such as an expanded one, may share their memory."""
        is_apart = given[0].is_contiguous() or (task.updates and 0 not in given[0].stride())
        return (in_place if is_apart else copying)(*given)

    def _overwrite(self, function: Callable[..., Any], task: Task, *given: Tensor) -> Any:
        """A part that updates a tensor in place gets a copy, unless nothing needs the old contents."""
        operands = list(given)
        for place, is_needed in task.writes.items():
            if is_needed or not (task.inputs[place] < len(self._wiring.arguments) or is_packed(given[place])):
                operands[place] = given[place].clone(memory_format=torch.contiguous_format)
        return function(*operands)

    def _for_target(self, target: str) -> Program:
        parts = [part if isinstance(part, Call) else part._for_target(target) for part in self._parts]
        return MixedProgram(target, self._graph, self._wiring, parts)

    def _store(self, writer: archive.Writer) -> dict[str, Any]:
        graph = writer.add_bytes(archive.pack(self._graph))
        parts = [
            {"kind": "call", **each._asdict()} if isinstance(each, Call) else each._store(writer)
            for each in self._parts
        ]
        return {"kind": "mixed", "target": self._target, "graph": graph, "wiring": self._wiring, "parts": parts}


def _apart(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.clone() if tensor.untyped_storage() is other.untyped_storage() else tensor


def _run(tasks: Iterable[_Bound], values: list[Any]) -> None:
    fetch = values.__getitem__
    for function, inputs, outputs, dead in tasks:
        if len(outputs) == 1:
            values[outputs.start] = function(*map(fetch, inputs))
        else:
            _scatter(function(*map(fetch, inputs)) or (), outputs, values)
        for each in dead:
            values[each] = None


def _scatter(results: Sequence[Any], outputs: range, values: list[Any]) -> None:
    if len(results) != len(outputs):
        raise ValueError(f"found that an op gave {len(results)} tensors, expected {len(outputs)} as in the trace")
    values[outputs.start : outputs.stop] = results


def _on_meta(call: Call, operands: Sequence[Any]) -> Any:
    try:
        return call.bind(_META)(*operands)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or _FROM_VALUES.intersection(call.op.tags):
            raise UnknownLaunchesError(f"only a run can tell the launches, since they follow {call.name}") from None
        raise
