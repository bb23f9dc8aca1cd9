"""Kernels, their launches, and the warps that run them."""

from collections.abc import Sequence

from trilith.dialect.definition import Op, Region, Result, Symbol, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.layout import is_power_of_two, log2
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_of
from trilith.dialect.strides import is_strided
from trilith.dialect.structure import ancestors, name_of, target_of, walk
from trilith.dialect.tile.types import (
    ELEMENT_TYPES,
    Tile,
    has_layout,
    is_tile,
    register_layout,
    require_i32,
    require_kind,
)

WARPGROUP = 4  # warps
_UPSTREAM_DIALECTS = ("arith.", "math.")
_CONTROL_FLOW = ("scf.for", "scf.if", "scf.yield")


class Kernel(
    Op,
    dialect=Tile,
    name="kernel",
    traits=[ir.IsIsolatedFromAboveTrait, ir.NoTerminatorTrait],
    effects=Effects(recursive=True),
):
    """One workgroup's program. Its arguments are i32s, and memrefs that are contiguous or strided.

    A memref's first element and its dynamic strides are aligned to 16 bytes, unless its offset is dynamic.
    """

    sym_name: str
    warps: int  # those that run the body, producers apart
    producer_registers: int = 0  # if not 0, one more warpgroup with this many registers a thread fills the rings
    resident: int = 1  # workgroups that should fit on one multiprocessor
    shared_bytes: int = 0  # set when shared memory is allocated
    body: Region

    @property
    def block(self) -> ir.Block:
        return self.body.blocks[0]

    @property
    def all_warps(self) -> int:
        return self.warps + (WARPGROUP if self.producer_registers else 0)

    def check(self) -> None:
        target = target_of(self)
        fits = is_power_of_two(self.warps) and self.all_warps * target.lanes <= 1024
        require(fits, f"needs a power of two of warps and at most 1024 threads, found {self.warps} warps")
        require(self.resident >= 1, f"resident must be at least 1, found {self.resident}")
        if self.producer_registers:
            require(target.warp_roles, f"cannot have a producer role on {target.name}")
            whole = self.warps % WARPGROUP == 0 and self.producer_registers in range(24, 257, 8)
            require(whole, "with a producer needs whole warpgroups, and 24 to 256 producer registers in steps of 8")
        for argument in self.block.arguments:
            require(_is_passable(argument.type), f"takes contiguous or strided memrefs and i32s, found {argument.type}")

    def check_body(self) -> None:
        lanes, checked = target_of(self).lanes, set()
        for op in walk(self):
            name = name_of(op)
            # Thousands of ops are of a few kinds.
            if (kind := (name, op.operation.block, *op.results.types)) not in checked:
                _check_member(op, lanes)
                checked.add(kind)
            if name == "arith.constant" and is_tile(op.results[0]):
                uniform = getattr(op.attributes["value"], "is_splat", False)
                require(uniform, "has a constant tile that does not have the same value in every element")


def _check_member(op: ir.OpView, lanes: int) -> None:
    """Looks only at the op's name, its place and the types of its results."""
    name = name_of(op)
    known = name.startswith(("tile.", *_UPSTREAM_DIALECTS)) or name in _CONTROL_FLOW
    require(known and not isinstance(op, Kernel | Launch), f"cannot hold '{name}'")
    if name.startswith(_UPSTREAM_DIALECTS):
        numbers = len(op.results) == 1 and isinstance(element_of(op.results[0].type), ir.IntegerType | ir.FloatType)
        plain = numbers and not isinstance(op.results[0].type, ir.MemRefType)
        require(plain, f"has a '{name}' that does not give one scalar or one register tile")
    elif name in _CONTROL_FLOW:
        carries_buffer = any(isinstance(each.type, ir.MemRefType) for each in op.results)
        require(not carries_buffer, f"cannot carry a buffer through '{name}'")
    for result in filter(is_tile, op.results):
        require_kind(result, f"has a '{name}' whose result")
        if has_layout(result):
            layout, warps = register_layout(result), warps_of(op)
            spans = (len(layout.lanes), len(layout.warps)) == (log2(lanes), log2(warps))
            require(spans, f"has a '{name}' whose layout is not for {warps} warps of {lanes} lanes")


def _is_passable(type_: ir.Type) -> bool:
    if not isinstance(type_, ir.MemRefType):
        return str(type_) == "i32"
    strided = is_strided(type_) and type_.layout.offset in (0, ir.ShapedType.get_dynamic_stride_or_offset())
    plain = type_ == ir.MemRefType.get(type_.shape, type_.element_type, type_.layout if strided else None)
    return plain and type_.rank > 0 and str(type_.element_type) in ELEMENT_TYPES


class KernelOp(Op):
    """An op that belongs inside a kernel."""

    def check_placement(self) -> None:
        require(any(isinstance(op, Kernel) for op in ancestors(self)), "belongs inside a 'tile.kernel'")


def kernel_of(op: ir.OpView) -> Kernel:
    return next(ancestor for ancestor in ancestors(op) if isinstance(ancestor, Kernel))


def warps_of(op: ir.OpView) -> int:
    """How many warps run `op`, or will once the roles are split."""
    kernel = kernel_of(op)
    for ancestor in ancestors(op):
        if isinstance(ancestor, Role):
            return ancestor.warps
        if name_of(ancestor) == "tile.produce" and kernel.producer_registers:
            return WARPGROUP
    return kernel.warps


class Launch(Op, dialect=Tile, name="launch", effects=Effects(reads="arguments", writes="arguments")):
    """On the host: runs `blocks` workgroups of a kernel. An index argument arrives as an i32."""

    blocks: Value
    arguments: Sequence[Value]
    kernel: Symbol

    def callee(self) -> Kernel:
        module = next(op for op in ancestors(self) if name_of(op) == "builtin.module")
        kernels = (op for op in module.regions[0].blocks[0].operations if isinstance(op, Kernel))
        found = next((kernel for kernel in kernels if kernel.sym_name == self.kernel), None)
        require(found is not None, f"names no kernel of this module: @{self.kernel}")
        assert found is not None
        return found

    def check(self) -> None:
        require(isinstance(self.blocks.type, ir.IndexType), f"needs an index of blocks, found {self.blocks.type}")
        passed = ["i32" if isinstance(value.type, ir.IndexType) else str(value.type) for value in self.arguments]
        taken = [str(argument.type) for block in self.callee().body.blocks for argument in block.arguments]
        require(passed == taken, f"passes ({', '.join(passed)}) to a kernel that takes ({', '.join(taken)})")


class Role(KernelOp, dialect=Tile, name="role", traits=[ir.NoTerminatorTrait], effects=Effects(recursive=True)):
    """Code for some of the kernel's warps. Roles end the kernel and run side by side."""

    first_warp: int
    warps: int
    registers: int = 0  # what each thread of its warpgroups may use; 0 keeps the kernel's own budget
    body: Region

    def check(self) -> None:
        kernel = kernel_of(self)
        require(isinstance(self.parent.opview, Kernel), "must stand directly in its kernel")
        aligned = is_power_of_two(self.warps) and self.first_warp % max(self.warps, WARPGROUP) == 0
        inside = self.first_warp >= 0 and self.first_warp + self.warps <= kernel.all_warps
        require(aligned and inside, f"needs an aligned power of two of the kernel's {kernel.all_warps} warps")
        later = [op for op in kernel.block.operations if self.operation.is_before_in_block(op)]
        require(all(isinstance(op, Role) for op in later), "may be followed by other roles only")


class ProgramId(KernelOp, dialect=Tile, name="program_id", pure=True):
    result: Result

    def check(self) -> None:
        require_i32(self.result, "the result")


class ProgramCount(KernelOp, dialect=Tile, name="program_count", pure=True):
    result: Result

    def check(self) -> None:
        require_i32(self.result, "the result")
