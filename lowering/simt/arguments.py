"""The arguments of a lowered kernel: a pointer and the dynamic sizes of each buffer, then the tensor maps.

Sizes that are equal in every launch share one argument. The bounds of boxes in such buffers are then worked out once,
and take one register.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trilith.dialect import plan, tile
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, integer
from trilith.dialect.structure import emit
from trilith.language.arithmetic import Expr, constant
from trilith.lowering.simt.equal_sizes import EqualSizes
from trilith.lowering.simt.tensor_maps import TensorMap

_Source = tuple[int, int | None]  # an argument of a `tile.launch`, and the axis whose size is meant


@dataclass(frozen=True)
class Memory:
    """A buffer as a thread sees it."""

    pointer: Value
    sizes: list[Expr | int]
    element_bytes: int

    def strides(self) -> list[Expr | int]:
        """In bytes, and as i64 where they are not constant."""
        strides: list[Expr | int] = [self.element_bytes]
        for size in reversed(self.sizes[1:]):
            strides.insert(0, strides[0] * (size if isinstance(size, int) else size.to(integer(64))))
        return strides


def _host_size(buffer: Value, axis: int) -> Expr:
    index = ir.IndexType.get()
    return Expr(emit("memref.dim", [buffer, constant(axis, index).value], [index]).result)


def host_sizes(buffer: Value) -> list[Expr | int]:
    return [_host_size(buffer, axis) if size < 0 else size for axis, size in enumerate(buffer.type.shape)]


@dataclass(frozen=True)
class Assumptions:
    """What holds in every launch of a kernel."""

    equal_numbers: Sequence[int]  # for each dynamic size and scalar, in order, the first that equals it
    follows_itself: bool


def equal_numbers(kernel: tile.Kernel, launches: Mapping[tile.Launch, EqualSizes]) -> list[int]:
    own = [(list(each.arguments), sizes) for each, sizes in launches.items() if each.kernel == kernel.sym_name]
    keys: list[Hashable] = []
    for place, type_ in enumerate(kernel.block.arguments.types):
        if isinstance(type_, ir.MemRefType):
            axes = [axis for axis, size in enumerate(type_.shape) if size < 0]
            keys += [tuple(sizes.of_axis(given[place], axis) for given, sizes in own) for axis in axes]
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
                sizes = [self._number(place, axis) if size < 0 else size for axis, size in enumerate(memref.shape)]
                self.buffers[argument] = Memory(pointer, sizes, element_bytes(memref))
            else:
                self.scalars[argument] = self._number(place, None)

    def _number(self, place: int, axis: int | None) -> Expr:
        if (first := next(self._firsts)) not in self._numbers:
            self._numbers[first] = Expr(self._add("i32"))
            self.sources.append((place, axis))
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
            given[place] if axis is None else _host_size(given[place], axis).value for place, axis in self.sources
        ]
        for each in self.tensor_maps:
            buffer = given[each.argument]
            passed.append(plan.EncodeTensorMap(buffer, **each.encoding(host_sizes(buffer))).result)
        return passed
