"""How the parts of a mixed program hand values to each other, and how long each value's memory is needed."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from trilith._runtime.aten import Call
from trilith._runtime.plan import Argument, _tuples
from trilith._runtime.program import Program

Part: TypeAlias = Program | Call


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
        return cls(tuple(map(Argument._make, arguments)), tuple(map(Step._make, steps)), results, updates)


class Task(NamedTuple):
    """A step, with what follows from its place among the others."""

    part: int
    inputs: tuple[int, ...]
    outputs: range
    on_sizes: bool  # It needs nothing but the arguments' sizes.
    writes: dict[int, bool]  # by the position of each input that it overwrites: whether the old contents are needed
    dead: tuple[int, ...]  # the values that no later step needs


def schedule(wiring: Wiring, parts: Sequence[Part]) -> list[Task]:
    given, end = len(wiring.arguments), len(wiring.steps)
    memory = [{number} for number in range(given)]  # for each value, those in whose memory it may lie
    outputs, sizes, last_uses = list[range](), set[int](), dict[int, int]()
    on_sizes: list[bool] = []
    for number, (position, inputs) in enumerate(wiring.steps):
        part = parts[position]
        call = part if isinstance(part, Call) else None
        count = part.results if isinstance(part, Call) else len(part._plan.results)
        outputs.append(range(len(memory), len(memory) + count))
        aliased = set(inputs) - sizes if call and call.may_alias and not call.reads_sizes else ()
        memory += [{each}.union(*(memory[value] for value in aliased)) for each in outputs[-1]]
        known = range(given) if call and call.reads_sizes else ()
        on_sizes.append(bool(call and not call.gives_tensors and all(n in sizes or n in known for n in inputs)))
        if on_sizes[-1]:
            sizes.update(outputs[-1])
        else:
            last_uses |= dict.fromkeys({*inputs, *outputs[-1]} - sizes, number)
    last_uses |= {each: end for each in (*wiring.results, *dict(wiring.updates).values()) if each is not None}
    needed = dict.fromkeys(set(range(given)) - dict(wiring.updates).keys(), end)  # until when each memory is
    dead: list[list[int]] = [[] for _ in range(end + 1)]
    for value, number in last_uses.items():
        needed |= {each: max(needed.get(each, 0), number) for each in memory[value]}
        dead[number].append(value)

    def is_shared(number: int, inputs: tuple[int, ...], value: int) -> bool:
        overlapping = sum(not memory[value].isdisjoint(memory[other]) for other in inputs)
        return overlapping > 1 or any(needed[each] > number for each in memory[value])

    tasks = []
    for number, (position, inputs) in enumerate(wiring.steps):
        written = [] if isinstance(part := parts[position], Call) else [each.donated for each in part._plan.arguments]
        writes = {place: is_shared(number, inputs, inputs[place]) for place, each in enumerate(written) if each}
        tasks.append(Task(position, inputs, outputs[number], on_sizes[number], writes, tuple(dead[number])))
    return tasks
