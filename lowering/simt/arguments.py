"""The arguments of a lowered kernel: a pointer and the dynamic sizes of each buffer, then the tensor maps."""

from dataclasses import dataclass

from trilith.dialect import plan, tile
from trilith.dialect.arithmetic import Expr, constant, emit
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, integer
from trilith.lowering.simt.tensor_maps import TensorMap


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


def host_sizes(buffer: Value) -> list[Expr | int]:
    index = ir.IndexType.get()
    return [
        Expr(emit("memref.dim", [buffer, constant(axis, index).value], [index]).result)
        if buffer.type.is_dynamic_dim(axis)
        else size
        for axis, size in enumerate(buffer.type.shape)
    ]


class Signature:
    def __init__(self, kernel: tile.Kernel, block: ir.Block, threads: int) -> None:
        self.threads, self.shared_bytes = threads, kernel.shared_bytes
        self.buffers: dict[Value, Memory] = {}
        self.scalars: dict[Value, Expr] = {}
        self._block = block
        self._tensor_maps: dict[TensorMap, Value] = {}
        for argument in kernel.block.arguments:
            if isinstance(memref := argument.type, ir.MemRefType):
                pointer = self._add("!llvm.ptr<1>")
                sizes = [Expr(self._add("i32")) if size < 0 else size for size in memref.shape]
                self.buffers[argument] = Memory(pointer, sizes, element_bytes(memref))
            else:
                self.scalars[argument] = Expr(self._add("i32"))

    def _add(self, type_: str) -> Value:
        return self._block.add_argument(ir.Type.parse(type_), self._block.owner.location)

    def tensor_map(self, wanted: TensorMap) -> Value:
        if wanted not in self._tensor_maps:
            self._tensor_maps[wanted] = self._add("!llvm.ptr")
        return self._tensor_maps[wanted]

    def host_arguments(self, given: list[Value]) -> list[Value]:
        """What a `plan.launch` passes, for the arguments of a `tile.launch`."""
        passed = []
        for value in given:
            sizes = host_sizes(value) if isinstance(value.type, ir.MemRefType) else []
            passed += [value, *(size.value for size in sizes if isinstance(size, Expr))]
        for each in self._tensor_maps:
            buffer = given[each.argument]
            passed.append(plan.EncodeTensorMap(buffer, **each.encoding(host_sizes(buffer))).result)
        return passed
