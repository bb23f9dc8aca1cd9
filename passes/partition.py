"""Cuts a graph into parts that hold only composite ops or only ordinary ones. Only tensors pass between parts.

Ordinary ops keep their order, and with it their random numbers and the memory that they need. They change places only
with composite ops, so that those come together and fuse. Sizes, lists, constants and casts are not placed: whatever
needs one has it computed.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trilith.dialect import torch
from trilith.dialect.composite import Composite
from trilith.dialect.declared import overwritten
from trilith.dialect.definition import Value
from trilith.dialect.donation import donate
from trilith.dialect.function import body_of, new_function
from trilith.dialect.mlir import ir
from trilith.dialect.structure import emit, name_of, producer, walk
from trilith.passes.base import PassError
from trilith.passes.rewriting import clone

_NOTES = ("torch.bind_symbolic_shape", "torch.aten._assert_tensor_metadata")  # The types say as much.


@dataclass(eq=False)
class Part:
    is_composite: bool
    ops: list[Any] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)  # as its ops see them, which may be through casts
    outputs: list[Value] = field(default_factory=list)


def partition(block: ir.Block, results: Sequence[Value], draws: Callable[[Any], bool]) -> list[Part]:
    """The parts in the order in which they run. `results` are the tensors that must be computed.

    `draws` says whether an ordinary op may draw random numbers.
    """
    ops = list(block.operations)[:-1]
    placer = _Placer({op.operation: number for number, op in enumerate(ops)}, draws)
    effects = [op for op in ops if isinstance(op, Composite) or _is_assertion(op)]
    used = placer.unplaced([*results, *(each for op in effects for each in _tensors_read(op))])
    live = {op.operation for op in (*effects, *used)}
    for op in ops:
        if isinstance(op, Composite):
            placer.add_composite(op)
        elif op.operation in live:
            placer.waiting[op.operation] = op
    placer.add_ordinary(list(placer.waiting.values()))
    needed = {torch.uncast(each) for each in results}
    for part in placer.parts:
        read = (each for op in part.ops for each in _tensors_read(op))
        part.inputs = [each for each in dict.fromkeys(read) if placer.home(each) is not part]
        needed.update(map(torch.uncast, part.inputs))
    for part in placer.parts:
        part.outputs = [each for op in part.ops for each in op.results if each in needed]
    return [part for part in placer.parts if part.outputs or not part.is_composite]


class _Placer:
    def __init__(self, order: dict[ir.Operation, int], draws: Callable[[Any], bool]) -> None:
        self.parts: list[Part] = []
        self.waiting: dict[ir.Operation, Any] = {}  # the ordinary ops that have been passed, and not placed
        self._order, self._draws = order, draws
        self._homes: dict[ir.Operation, Part] = {}
        self._overwritten: set[Value] = set()  # by the latest composite part

    def home(self, tensor: Value) -> Part | None:
        op = producer(torch.uncast(tensor))
        return None if op is None else self._homes.get(op.operation)

    def unplaced(self, tensors: Iterable[Value]) -> list[Any]:
        """The ordinary ops that the tensors still wait for, in the graph's order."""
        found: dict[ir.Operation, Any] = {}
        waiting = list(tensors)
        while waiting:
            op = producer(torch.uncast(waiting.pop()))
            if op is not None and op.operation not in self._homes and op.operation not in found:
                found[op.operation] = op
                waiting += _tensors_read(op)
        return [found[each] for each in sorted(found, key=self._order.__getitem__)]

    def add_ordinary(self, ops: list[Any], ahead: bool = False) -> None:
        """At the end, or `ahead` of the composite part that stands there."""
        place = len(self.parts) - ahead
        if ops and (place == 0 or self.parts[place - 1].is_composite):
            self.parts.insert(place, Part(is_composite=False))
            place += 1
        for op in ops:
            self._place(self.waiting.pop(op.operation), self.parts[place - 1])

    def add_composite(self, op: Any) -> None:
        tensors = _tensors_read(op)
        needed, last = self.unplaced(tensors), self.parts[-1] if self.parts else Part(is_composite=False)
        follows = any(self.home(read) is last for each in needed for read in _tensors_read(each))
        blocked = follows or any(map(self._draws, needed))
        recast = any(self.home(each) is last and torch.uncast(each) != each for each in tensors)
        stale = not self._overwritten.isdisjoint(map(torch.uncast, tensors))
        if last.is_composite and not (blocked or recast or stale):
            self.add_ordinary(needed, ahead=True)
        else:
            self.add_ordinary(list(self.waiting.values()))
            self.parts.append(Part(is_composite=True))
            self._overwritten = set()
        self._overwritten.update(map(torch.uncast, _updated(op)))
        self._place(op, self.parts[-1])

    def _place(self, op: Any, part: Part) -> None:
        part.ops.append(op)
        self._homes[op.operation] = part


def _is_assertion(op: Any) -> bool:
    return not len(op.results) and torch.full_name(op) not in _NOTES


def _operands(op: Any) -> list[Value]:
    """With those that its regions take from outside."""
    if not len(op.regions):
        return list(op.operands)
    nested = list(walk(op))
    for each in nested:
        if isinstance(each, Composite):
            raise PassError(each, f"cannot stand within '{name_of(op)}': control flow holds only ordinary ops")
    blocks = [block for each in (op, *nested) for region in each.regions for block in region.blocks]
    inner = {value for each in nested for value in each.results} | {
        value for block in blocks for value in block.arguments
    }
    return [operand for each in (op, *nested) for operand in each.operands if operand not in inner]


def _tensors_read(op: Any) -> list[Value]:
    """Its tensor operands, and those from which the others are computed."""
    found, waiting, seen = [], _operands(op)[::-1], set()
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            if torch.is_tensor(value):
                found.append(value)
            else:
                waiting += _operands(producer(value))[::-1]
    return found


def _updated(op: Any) -> list[Value]:
    """The operands whose memory a composite op takes for its results."""
    return [operand for result in op.results if (operand := overwritten(result)) is not None]


def extract(part: Part) -> ir.Operation:
    """A module whose one function is the part. Its text without locations is the same for equal parts."""
    with part.ops[0].location:
        module = new_function([each.type for each in part.inputs], [each.type for each in part.outputs])
        block = body_of(module)
        mapping = dict(zip(part.inputs, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            for op in part.ops:
                for each in with_prerequisites(op, mapping, _operands):
                    clone(each, mapping)
            emit("func.return", [mapping[each] for each in part.outputs], [])
    for argument in [mapping[each] for op in part.ops for each in _updated(op) if each in part.inputs]:
        donate(argument)
    return module


def with_prerequisites(op: Any, known: Container[Value], operands: Callable[[Any], Iterable[Value]]) -> Iterator[Any]:
    """The ops that give its unknown operands, and then itself. The caller makes the results of each one known."""
    path = [op]
    while path:
        missing = next((each for each in operands(path[-1]) if each not in known), None)
        if missing is None:
            yield path.pop()
        else:
            path.append(producer(missing))
