"""The arguments of a lowered kernel: a pointer and the dynamic sizes of each buffer, then the tensor maps.

Sizes that are equal in every launch share one argument. The bounds of boxes in such buffers are then worked out once,
and take one register.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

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


class Signature:
    def __init__(self, kernel: tile.Kernel, launches: Sequence[tile.Launch], block: ir.Block, threads: int) -> None:
        self.threads, self.shared_bytes = threads, kernel.shared_bytes
        self.buffers: dict[Value, Memory] = {}
        self.scalars: dict[Value, Expr] = {}
        self._block, self._launches = block, [(list(each.arguments), EqualSizes(each)) for each in launches]
        self._sources: list[_Source] = []
        self._numbers: dict[Hashable, Expr] = {}
        self._tensor_maps: dict[TensorMap, Value] = {}
        for place, argument in enumerate(kernel.block.arguments):
            if isinstance(memref := argument.type, ir.MemRefType):
                pointer = self._add("!llvm.ptr<1>")
                self._sources.append((place, None))
                sizes = [self._number(place, axis) if size < 0 else size for axis, size in enumerate(memref.shape)]
                self.buffers[argument] = Memory(pointer, sizes, element_bytes(memref))
            else:
                self.scalars[argument] = self._number(place, None)

    def _number(self, place: int, axis: int | None) -> Expr:
        key = tuple(
            sizes.of_number(given[place]) if axis is None else sizes.of_axis(given[place], axis)
            for given, sizes in self._launches
        )
        if not key or key not in self._numbers:
            self._numbers[key] = Expr(self._add("i32"))
            self._sources.append((place, axis))
        return self._numbers[key]

    def _add(self, type_: str) -> Value:
        return self._block.add_argument(ir.Type.parse(type_), self._block.owner.location)

    def tensor_map(self, wanted: TensorMap) -> Value:
        if wanted not in self._tensor_maps:
            self._tensor_maps[wanted] = self._add("!llvm.ptr")
        return self._tensor_maps[wanted]

    def host_arguments(self, given: list[Value]) -> list[Value]:
        """What a `plan.launch` passes, for the arguments of a `tile.launch`."""
        passed = [
            given[place] if axis is None else _host_size(given[place], axis).value for place, axis in self._sources
        ]
        for each in self._tensor_maps:
            buffer = given[each.argument]
            passed.append(plan.EncodeTensorMap(buffer, **each.encoding(host_sizes(buffer))).result)
        return passed
