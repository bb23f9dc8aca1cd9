"""A program's host function as plain data, which both the C launcher and the emulator follow.

Every size is a slot in one list of 64-bit integers: first each argument's measurements, then the device's
multiprocessor count, then the result of each step. Buffers are numbered too: the arguments, then the allocations.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, starmap
from typing import Any, NamedTuple, Self, TypeAlias, get_args

Slot: TypeAlias = int
Slots: TypeAlias = tuple[Slot, ...]


class Argument(NamedTuple):
    name: str
    dtype: str  # by torch's name
    shape: tuple[int | None, ...]  # None is dynamic
    donated: bool = False  # the kernels may write it
    free: tuple[int, ...] = ()  # the axes that have strides of their own. See `dialect/strides.py`.
    aligned: bool = True

    @property
    def measurement_count(self) -> int:
        """They are its sizes, the strides of its free axes, and its offset if it is unaligned."""
        return len(self.shape) + len(self.free) + (not self.aligned)


class Step(NamedTuple):
    """`constant` gives `a` itself; `require` fails with message `b` unless slot `a` is set; the rest read slots."""

    operation: str
    a: int
    b: int = 0
    c: int = 0


class Allocation(NamedTuple):
    dtype: str
    shape: Slots


class Pointer(NamedTuple):
    buffer: int


class Integer(NamedTuple):
    slot: Slot


class Turn(NamedTuple):
    """The number of the turn at hand. Consecutive launches that take it run as a loop."""

    turns: Slot


class TensorMap(NamedTuple):
    """The fields of `plan.encode_tensor_map`."""

    buffer: int
    element_bytes: int
    sizes: Slots
    strides: Slots
    box: tuple[int, ...]
    swizzle: int


Parameter: TypeAlias = Pointer | Integer | Turn | TensorMap


class Launch(NamedTuple):
    kernel: str
    blocks: Slot
    threads: int
    shared_bytes: int
    parameters: tuple[Parameter, ...]

    @property
    def buffers(self) -> list[int]:
        return list(dict.fromkeys(each.buffer for each in self.parameters if isinstance(each, Pointer | TensorMap)))

    @property
    def turn(self) -> Turn | None:
        return next((each for each in self.parameters if isinstance(each, Turn)), None)


class Result(NamedTuple):
    buffer: int
    view: Slots | None  # None where the buffer has the result's shape already


class Plan(NamedTuple):
    arguments: tuple[Argument, ...]
    steps: tuple[Step, ...]
    messages: tuple[str, ...]  # in which {n} stands for the value of slot n
    allocations: tuple[Allocation, ...]
    launches: tuple[Launch, ...]
    results: tuple[Result, ...]

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Undoes `json`, which stores every tuple as a list."""
        arguments, steps, messages, allocations, launches, results = _tuples(data)
        return cls(
            tuple(starmap(Argument, arguments)),
            tuple(map(Step._make, steps)),
            messages,
            tuple(map(Allocation._make, allocations)),
            tuple(Launch._make((*rest, tuple(map(_parameter, parameters)))) for *rest, parameters in launches),
            tuple(map(Result._make, results)),
        )

    def to_json(self) -> Any:
        """Names each parameter's kind, which `json` would lose."""
        launches = [
            (*rest, [(type(each).__name__, *each) for each in parameters]) for *rest, parameters in self.launches
        ]
        return [self.arguments, self.steps, self.messages, self.allocations, launches, self.results]

    def stretches(self) -> list[tuple[Turn | None, list[Launch]]]:
        """The launches in their order, cut into loops and what lies between those."""
        return [(turn, list(launches)) for turn, launches in groupby(self.launches, lambda launch: launch.turn)]

    def issued(self, slots: Sequence[int]) -> Iterator[tuple[Launch, int]]:
        """What a call launches, each with the number of its turn."""
        for turn, launches in self.stretches():
            for number in range(slots[turn.turns] if turn else 1):
                yield from ((launch, number) for launch in launches if slots[launch.blocks])

    def evaluate(self, measurements: Sequence[Sequence[int]], multiprocessors: int) -> list[int]:
        """The value of every slot. Sizes that the plan refuses raise a ValueError."""
        slots = [number for each in measurements for number in each] + [multiprocessors]
        for operation, a, b, c in self.steps:
            if operation == "constant":
                value = a
            elif operation == "require":
                if not (value := slots[a]):
                    raise ValueError(self.messages[b].format(*slots))
            elif operation == "select":
                value = slots[b] if slots[a] else slots[c]
            else:
                value = _calculate(operation, slots[a], slots[b])
            slots.append(value)
        return slots


def _tuples(data: Any) -> Any:
    return tuple(map(_tuples, data)) if isinstance(data, list) else data


def _parameter(data: tuple[Any, ...]) -> Parameter:
    kinds: dict[str, Callable[..., Parameter]] = {kind.__name__: kind for kind in get_args(Parameter)}
    return kinds[data[0]](*data[1:])


def _truncating_divide(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _shift_count(count: int) -> int:
    if not 0 <= count < 63:
        raise OverflowError
    return count


# By the names of arith's ops and of cmpi's predicates. The C launcher has the same table.
BINARY_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": _truncating_divide,
    "remsi": lambda a, b: a - b * _truncating_divide(a, b),
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "minsi": min,
    "maxsi": max,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": lambda a, b: a << _shift_count(b),
    "shrsi": lambda a, b: a >> _shift_count(b),
    "eq": operator.eq,
    "ne": operator.ne,
    "slt": operator.lt,
    "sle": operator.le,
    "sgt": operator.gt,
    "sge": operator.ge,
}


def _calculate(operation: str, a: int, b: int) -> int:
    try:
        value = int(BINARY_OPERATIONS[operation](a, b))
        if abs(value) < 2**63:
            return value
    except ArithmeticError:
        pass
    raise ValueError(f"the sizes of the arguments lead to {operation}({a}, {b}), which has no 64-bit value")
