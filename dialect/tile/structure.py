"""Kernels, their launches, and the warps that run them."""

from collections.abc import Sequence
from typing import TypeAlias

from trilith.dialect.definition import Op, Region, Result, Symbol, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.layout import is_power_of_two, log2
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_of
from trilith.dialect.strides import is_strided
from trilith.dialect.structure import ancestors, name_of, outer_ops_of, target_of, walk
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
_MOST_TEAMS = 15  # Each has a hardware barrier.


class _Team(Op):
    """An op with `warps` that run its `body` together, and perhaps a producer."""

    @property
    def block(self) -> ir.Block:
        return self.body.blocks[0]

    @property
    def all_warps(self) -> int:
        warps: int = self.warps
        return warps + (WARPGROUP if self.producer_registers else 0)

    def _is_for_teams(self) -> bool:
        """Whether its own warps hold no tile: it parts into teams or, with no body, declares a kernel that does."""
        return self.warps > 0 and self.warps % WARPGROUP == 0 and bool(not self.block.operations or _endings(self))

    def check(self) -> None:
        target = target_of(self)
        fits = (is_power_of_two(self.warps) or self._is_for_teams()) and self.all_warps * target.lanes <= 1024
        require(fits, f"needs a power of two of warps and at most 1024 threads, found {self.warps} warps")
        if self.producer_registers:
            require(target.warp_roles, f"cannot have a producer role on {target.name}")
            whole = self.warps % WARPGROUP == 0 and self.producer_registers in range(24, 257, 8)
            require(whole, "with a producer needs whole warpgroups, and 24 to 256 producer registers in steps of 8")


class Kernel(
    _Team,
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
    beside: int = 0  # if not 0, `tile-join` starts this many of its workgroups beside the launch before it
    body: Region

    def check(self) -> None:
        super().check()
        require(self.resident >= 1, f"resident must be at least 1, found {self.resident}")
        require(self.beside >= 0, f"beside must not be negative, found {self.beside}")
        for argument in self.block.arguments:
            require(_is_passable(argument.type), f"takes contiguous or strided memrefs and i32s, found {argument.type}")

    def check_body(self) -> None:
        lanes, checked = target_of(self).lanes, set()
        for op in walk(self):
            name = name_of(op)
            if name == "tile.teams":
                _check_parting(self)
            # Thousands of ops are of a few kinds.
            if (kind := (name, op.operation.block, *op.results.types)) not in checked:
                _check_member(op, lanes)
                checked.add(kind)
            if name == "arith.constant" and is_tile(op.results[0]):
                uniform = getattr(op.attributes["value"], "is_splat", False)
                require(uniform, "has a constant tile that does not have the same value in every element")


def _check_parting(kernel: Kernel) -> None:
    """Of a kernel that has teams. Constants may stand outside them, where `canonicalize` gathers them."""
    for op in walk(kernel):
        if team_of(op) == kernel and name_of(op) != "arith.constant":
            are_plain = all(isinstance(type_, ir.IntegerType | ir.FloatType) for type_ in op.results.types)
            require(are_plain, f"has teams, and so only scalars outside them, found '{name_of(op)}'")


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
        if has_layout(result) and (name != "arith.constant" or not _endings(team_of(op))):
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


class Teams(_Team, dialect=Tile, name="teams", traits=[ir.NoTerminatorTrait], effects=Effects(recursive=True)):
    """The workgroup parts into `count` teams, and ends with them. The body's argument is a team's number.

    Each team runs the body as a kernel's workgroup would, with barriers and shared memory of its own.
    """

    count: int
    warps: int
    producer_registers: int = 0
    shared_bytes: int = 0  # of each team
    body: Region

    check_placement = KernelOp.check_placement

    def check(self) -> None:
        super().check()
        kernel, target = kernel_of(self), target_of(self)
        require(target.warp_roles, f"is not available on {target.name}")
        require(list(map(str, self.block.arguments.types)) == ["i32"], "needs an i32 as its body's one argument")
        require(self.count in range(1, _MOST_TEAMS + 1), f"takes a count of 1 to {_MOST_TEAMS}, found {self.count}")
        require(self.count == 1 or not self.producer_registers, "with a producer must have a count of 1")
        fills = self.count * self.all_warps == kernel.warps and not kernel.producer_registers
        require(fills, f"must share out the kernel's {kernel.warps} warps, found {self.count} x {self.all_warps}")
        require(self in _endings(kernel), "must end the workgroup, under branches only")


Team: TypeAlias = Kernel | Teams  # A kernel that does not part is one team.


def kernel_of(op: ir.OpView) -> Kernel:
    return next(ancestor for ancestor in ancestors(op) if isinstance(ancestor, Kernel))


def team_of(op: ir.OpView) -> Team:
    return next(ancestor for ancestor in ancestors(op) if isinstance(ancestor, Team))


def teams_of(kernel: Kernel) -> Sequence[Team]:
    return _endings(kernel) or [kernel]


def _endings(op: ir.OpView) -> list[Teams]:
    """Those that end the op's blocks, or the branches that end them."""
    found = []
    for block in (block for region in op.regions for block in region.blocks):
        if (number := len(block.operations) - (1 if isinstance(op, Kernel) else 2)) >= 0:
            last = block.operations[number]
            found += [last] if isinstance(last, Teams) else _endings(last) if name_of(last) == "scf.if" else []
    return found


def all_teams(module: ir.Operation) -> list[Team]:
    return [team for kernel in outer_ops_of(module, Kernel) for team in teams_of(kernel)]


def warps_of(op: ir.OpView) -> int:
    """How many warps run `op`, or will once the roles are split."""
    team = team_of(op)
    for ancestor in ancestors(op):
        if isinstance(ancestor, Role):
            return ancestor.warps
        if name_of(ancestor) == "tile.produce" and team.producer_registers:
            return WARPGROUP
    return team.warps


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
    """Code for some of a team's warps. Roles end the team and run side by side."""

    first_warp: int
    warps: int
    registers: int = 0  # what each thread of its warpgroups may use; 0 keeps the kernel's own budget
    body: Region

    def check(self) -> None:
        team = team_of(self)
        require(self.parent.opview == team, "must stand directly in its kernel")
        aligned = self.warps == 1 or (is_power_of_two(self.warps) and self.first_warp % max(self.warps, WARPGROUP) == 0)
        inside = self.first_warp >= 0 and self.first_warp + self.warps <= team.all_warps
        require(aligned and inside, f"needs an aligned power of two of the kernel's {team.all_warps} warps")
        later = [op for op in team.block.operations if self.operation.is_before_in_block(op)]
        require(all(isinstance(op, Role) for op in later), "may be followed by other roles only")
        for other in later:
            if other.first_warp // WARPGROUP == self.first_warp // WARPGROUP:
                are_alike = self.warps == other.warps == 1 and self.registers == other.registers
                require(are_alike, "may share a warpgroup only if each role has one warp, and the same registers")


class ProgramId(KernelOp, dialect=Tile, name="program_id", pure=True):
    result: Result

    def check(self) -> None:
        require_i32(self.result, "the result")


class ProgramCount(KernelOp, dialect=Tile, name="program_count", pure=True):
    result: Result

    def check(self) -> None:
        require_i32(self.result, "the result")
