"""The arguments of a lowered kernel: a pointer and the dynamic sizes and strides of each buffer, then the tensor maps.

Sizes that are equal in every launch share one argument. The bounds of boxes in such buffers are then worked out once,
and take one register.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from trilith.dialect import plan, tile
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.strides import is_aligned, is_strided, static_strides
from trilith.dialect.structure import emit
from trilith.language.arithmetic import Expr, constant
from trilith.lowering.simt.equal_sizes import EqualSizes
from trilith.lowering.simt.memory import Geometry, Memory
from trilith.lowering.simt.tensor_maps import TensorMap

_Number = tuple[Literal["size", "stride", "offset"], int]  # of a buffer, along an axis
_Source = tuple[int, _Number | None]  # an argument of a `tile.launch`, or one of its numbers


def _dynamic_numbers(memref: ir.Type) -> list[_Number]:
    numbers: list[_Number] = [("size", axis) for axis, size in enumerate(memref.shape) if size < 0]
    if is_strided(memref):
        numbers += [("stride", axis) for axis, stride in enumerate(static_strides(memref)) if stride is None]
    return numbers if is_aligned(memref) else [*numbers, ("offset", 0)]


def _host_number(buffer: Value, number: _Number) -> Expr:
    (kind, axis), index = number, ir.IndexType.get()
    if kind == "size":
        return Expr(emit("memref.dim", [buffer, constant(axis, index).value], [index]).result)
    return Expr((plan.Stride(buffer, axis, index) if kind == "stride" else plan.Offset(buffer, index)).result)


def _geometry(memref: ir.Type, find: Callable[[_Number], Expr]) -> Geometry:
    found = {number: find(number) for number in _dynamic_numbers(memref)}
    sizes = [found.get(("size", axis), size) for axis, size in enumerate(memref.shape)]
    strides = [found.get(("stride", axis), stride or 0) for axis, stride in enumerate(static_strides(memref))]
    return Geometry(sizes, strides if is_strided(memref) else None, found.get(("offset", 0)))


@dataclass(frozen=True)
class Assumptions:
    """What holds in every launch of a kernel."""

    equal_numbers: Sequence[int]  # for each scalar and each buffer's dynamic numbers, the first that equals it
    follows_itself: bool


def equal_numbers(kernel: tile.Kernel, launches: Mapping[tile.Launch, EqualSizes]) -> list[int]:
    own = [(list(each.arguments), sizes) for each, sizes in launches.items() if each.kernel == kernel.sym_name]
    keys: list[Hashable] = []
    for place, type_ in enumerate(kernel.block.arguments.types):
        if isinstance(type_, ir.MemRefType):
            for kind, axis in _dynamic_numbers(type_):
                if kind == "size":
                    keys.append(tuple(sizes.of_axis(given[place], axis) for given, sizes in own))
                else:
                    keys.append((kind, axis, *(given[place] for given, _ in own)))
        else:
            keys.append(tuple(sizes.of_number(given[place]) for given, sizes in own))
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(key, number) if own else number for number, key in enumerate(keys)]


class Signature:
    """The arguments of a kernel that is being lowered."""

    def __init__(self, kernel: tile.Kernel, equal_numbers: Sequence[int], block: ir.Block) -> None:
        self.buffers: dict[Value, Memory] = {}
        self.scalars: dict[Value, Expr] = {}
        self.sources: list[_Source] = []
        self.tensor_maps: dict[TensorMap, Value] = {}
        self._block, self._firsts = block, iter(equal_numbers)
        self._numbers: dict[int, Expr] = {}
        for place, argument in enumerate(kernel.block.arguments):
            if isinstance(memref := argument.type, ir.MemRefType):
                pointer = self._add("!llvm.ptr<1>")
                pointer.set_location(argument.location)
                self.sources.append((place, None))
                geometry = _geometry(memref, partial(self._number, place))
                self.buffers[argument] = Memory(pointer, element_bytes(memref), *geometry)
            else:
                self.scalars[argument] = self._number(place, None)

    def _number(self, place: int, number: _Number | None) -> Expr:
        if (first := next(self._firsts)) not in self._numbers:
            self._numbers[first] = Expr(self._add("i32"))
            self.sources.append((place, number))
        return self._numbers[first]

    def _add(self, type_: str) -> Value:
        return self._block.add_argument(ir.Type.parse(type_), self._block.owner.location)

    def tensor_map(self, wanted: TensorMap) -> Value:
        if wanted not in self.tensor_maps:
            self.tensor_maps[wanted] = self._add("!llvm.ptr")
        return self.tensor_maps[wanted]


@dataclass(frozen=True)
class Convention:
    """How to launch a lowered kernel."""

    threads: int
    shared_bytes: int
    sources: Sequence[_Source]
    tensor_maps: Sequence[TensorMap]

    @classmethod
    def from_json(cls, fields: Any) -> "Convention":
        return cls(**fields | {"tensor_maps": [TensorMap(**each) for each in fields["tensor_maps"]]})

    def host_arguments(self, given: list[Value]) -> list[Value]:
        """What a `plan.launch` passes, for the arguments of a `tile.launch`."""
        passed = [
            given[place] if part is None else _host_number(given[place], part).value for place, part in self.sources
        ]
        for each in self.tensor_maps:
            buffer = given[each.argument]
            geometry = _geometry(buffer.type, partial(_host_number, buffer))
            passed.append(plan.EncodeTensorMap(buffer, **each.encoding(geometry)).result)
        return passed
