"""How the parts of a mixed program hand values to each other, and how long each value's memory is needed."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import starmap
from typing import Any, NamedTuple, Self, TypeAlias

from trilith._runtime.aten import VIEWS, Call
from trilith._runtime.plan import Argument, _tuples
from trilith._runtime.program import Program

Part: TypeAlias = Program | Call

_REARRANGING = {f"aten.{name}" for name in ("reshape", "permute", "transpose", "t", "squeeze", "unsqueeze")}
_REARRANGING |= {"aten.alias", "aten.detach"}


class Step(NamedTuple):
    part: int
    inputs: tuple[int, ...]


class Wiring(NamedTuple):
    """Values go by number: first the arguments, then the results of each step."""

    arguments: tuple[Argument, ...]
    steps: tuple[Step, ...]
    results: tuple[int | None, ...]  # None stands for itself
    updates: tuple[tuple[int, int], ...]  # an argument, and the tensor whose contents it takes in the end

    @classmethod
    def from_json(cls, data: Any) -> Self:
        arguments, steps, results, updates = _tuples(data)
        return cls(tuple(starmap(Argument, arguments)), tuple(map(Step._make, steps)), results, updates)


class Task(NamedTuple):
    """A step, with what follows from its place among the others."""

    part: int
    inputs: tuple[int, ...]
    outputs: range
    on_sizes: bool  # It needs nothing but the arguments' sizes.
    writes: dict[int, bool]  # by the position of each input that it overwrites: whether the old contents are needed
    updates: bool  # It is an ordinary op that works in the memory of an argument that is updated.
    dead: tuple[int, ...]  # the values that no later step needs


class Dataflow:
    """Which step gives each value, which steps use it, and in whose memory it may lie."""

    def __init__(self, wiring: Wiring, parts: Sequence[Part]) -> None:
        self._steps, self._parts, self._given = wiring.steps, parts, len(wiring.arguments)
        self._updates, end = dict(wiring.updates), len(wiring.steps)
        self._memory = [{number} for number in range(self._given)]
        self._outputs, self._on_sizes = list[range](), list[bool]()
        self._producers, self._users = dict[int, int](), defaultdict[int, list[int]](list)
        sizes = set[int]()
        for number, (position, inputs) in enumerate(wiring.steps):
            part, call = parts[position], self._call(number)
            count = part.results if isinstance(part, Call) else len(part._plan.results)
            self._outputs.append(outputs := range(len(self._memory), len(self._memory) + count))
            self._producers |= dict.fromkeys(outputs, number)
            aliased = set(inputs) - sizes if call and call.may_alias and not call.reads_sizes else ()
            self._memory += [{each}.union(*(self._memory[value] for value in aliased)) for each in outputs]
            known = range(self._given) if call and call.reads_sizes else ()
            self._on_sizes.append(
                bool(call and not call.gives_tensors and all(n in sizes or n in known for n in inputs))
            )
            if self._on_sizes[-1]:
                sizes.update(outputs)
            else:
                for value in {*inputs, *outputs} - sizes:
                    self._users[value].append(number)
        for value in (*wiring.results, *self._updates.values(), *(set(range(self._given)) - self._updates.keys())):
            if value is not None:
                self._users[value].append(end)
        self._needs = defaultdict[int, set[int]](set)  # the steps that need each memory
        for value, users in self._users.items():
            for each in self._memory[value]:
                self._needs[each].update(users)

    def tasks(self) -> list[Task]:
        dead = defaultdict[int, list[int]](list)
        for value, users in self._users.items():
            dead[users[-1]].append(value)
        updating = {number for each in self._updates.items() for number in self._writers(*each)}
        tasks = []
        for number, (position, inputs) in enumerate(self._steps):
            if isinstance(part := self._parts[position], Call):
                is_temporary = part.can_overwrite and min(self._memory[inputs[0]]) >= self._given
                in_place = number in updating or (is_temporary and not self._is_shared(number, inputs[0]))
                writes = {0: False} if in_place else {}
            else:
                written = [place for place, each in enumerate(part._plan.arguments) if each.donated]
                writes = {place: self._is_shared(number, inputs[place]) for place in written}
            outputs, on_sizes = self._outputs[number], self._on_sizes[number]
            tasks.append(Task(position, inputs, outputs, on_sizes, writes, number in updating, tuple(dead[number])))
        return tasks

    def sources(self) -> dict[int, set[int]]:
        """For each argument that is updated, those to which a gradient would flow from its new contents."""
        sources = [{number} for number in range(self._given)]
        for number, (_, inputs) in enumerate(self._steps if self._updates else ()):
            call, count = self._call(number), len(self._outputs[number])
            stops = call and (call.name == "aten.detach" or (not call.gives_tensors and call.op is not None))
            found = set[int]().union(*(sources[each] for each in (() if stops else inputs)))
            passing = 1 if call and "batch_norm" in call.name else count  # Its statistics have no gradient.
            sources += [found] * passing + [set()] * (count - passing)
        return {argument: sources[value] for argument, value in self._updates.items()}

    def _call(self, number: int | None) -> Call | None:
        part = None if number is None else self._parts[self._steps[number].part]
        return part if isinstance(part, Call) else None

    def _is_shared(self, number: int, value: int, ignored: Collection[int] = ()) -> bool:
        """Whether another of the step's inputs, or a later step, needs the value's memory."""
        memory = self._memory[value]
        overlapping = sum(not memory.isdisjoint(self._memory[other]) for other in self._steps[number].inputs)
        return overlapping > 1 or any(n > number and n not in ignored for each in memory for n in self._needs[each])

    def _writers(self, argument: int, value: int) -> list[int]:
        """The scatters that make `value` of the argument, if all of them can work in its memory."""
        found = []
        while value != argument:
            call = self._call(number := self._producers.get(value))
            if call is None or number is None:
                return []
            value = self._steps[number].inputs[0] if self._steps[number].inputs else -1
            if call.can_overwrite and not self._is_shared(number, value):
                found += self._nest([number])
            elif call.name not in _REARRANGING:
                return []
        return found

    def _nest(self, nest: list[int]) -> list[int]:
        """`cache[layer, :, i] = k` scatters into a view, and then scatters the result to where that view lies."""
        outer, inputs = self._call(nest[-1]), self._steps[nest[-1]].inputs
        number = self._producers.get(inputs[1]) if outer and outer.name in VIEWS else None
        if not outer or number is None or not (inner := self._call(number)) or not inner.can_overwrite:
            return nest
        part = self._steps[number].inputs[0]
        view = self._call(viewing := self._producers.get(part))
        if view is None or viewing is None or self._users[inputs[1]] != [number, nest[-1]]:
            return nest
        found = (view.name, view.overload), view.arguments[1:], self._steps[viewing].inputs
        is_same = found == (VIEWS[outer.name], outer.arguments[2:], (inputs[0], *inputs[2:]))
        return self._nest([*nest, number]) if is_same and not self._is_shared(number, part, nest) else nest
