"""A kernel, and what it asks of the ops inside it."""

import re

from trilith.dialect.definition import InvalidError, Op, Region, require
from trilith.dialect.effects import Effects
from trilith.dialect.mlir import ext, ir
from trilith.dialect.simt.types import BUFFER, TENSOR_MAP, fits_registers, require_range, spelling
from trilith.dialect.simt.upstream import RESTRICTIONS, UPSTREAM_OPS
from trilith.dialect.structure import name_of, target_of, walk
from trilith.dialect.targets import Target

KERNEL_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")  # what both vendors' assemblers take


class Simt(ext.Dialect, name="simt"):  # type: ignore[call-arg]
    pass


class Kernel(
    Op,
    dialect=Simt,
    name="kernel",
    traits=[ir.IsIsolatedFromAboveTrait, ir.NoTerminatorTrait],
    effects=Effects(recursive=True),
):
    """Arguments are `!llvm.ptr<1>` (a buffer), `i32`, and `!llvm.ptr` (a tensor map passed by value)."""

    sym_name: str
    threads: int
    shared_bytes: int = 0
    resident: int = 1  # workgroups that should fit on one multiprocessor, which bounds the registers
    body: Region

    def check(self) -> None:
        target, name, threads = target_of(self), self.sym_name, self.threads
        require(
            KERNEL_NAME.fullmatch(name), f"needs a name of a letter and then letters, digits or '_', found '{name}'"
        )
        whole = threads in range(target.lanes, 1025, target.lanes)
        require(whole, f"needs whole warps of {target.lanes} and at most 1024 threads, found {threads}")
        require_range(self, "shared_bytes", 0, target.shared_bytes)
        require_range(self, "resident", 1, 32)
        passable = (BUFFER, "i32", TENSOR_MAP) if target.transport == "tma" else (BUFFER, "i32")
        for found in map(spelling, self.body.blocks[0].arguments.types):
            require(found in passable, f"takes {' or '.join(passable)} on {target.name}, found {found}")

    @classmethod
    def verify_region_invariants(cls, operation: ir.Operation) -> bool:
        """One walk checks all that depends on the target, and reports a fault at the op that has it."""
        if cls.is_trusted():
            return True
        kernel: Kernel = operation.opview
        target = target_of(kernel)
        for op in walk(kernel):
            try:
                _check_member(op, kernel, target)
            except InvalidError as error:
                op.location.emit_error(f"'{name_of(op)}' op {error}")
                return False
        return True


def _check_member(op: ir.OpView, kernel: Kernel, target: Target) -> None:
    if isinstance(op, ThreadOp):
        require(op.exists_on(target), f"has no instruction on {target.name}")
        op.check_within(kernel, target)
    else:
        name = name_of(op)
        require(name in UPSTREAM_OPS, "does not belong in a 'simt.kernel'")
        if name in RESTRICTIONS:
            RESTRICTIONS[name](op)
    # No result is a pointer, so every access names the kernel argument that it reaches.
    for type_ in op.results.types:
        if not fits_registers(type_, target):
            raise InvalidError(f"gives {type_}, which the registers of {target.name} cannot hold")


class ThreadOp(Op):
    """An op that belongs inside a kernel."""

    def check_placement(self) -> None:
        parent = self.operation.parent
        while parent is not None and parent.name != Kernel.OPERATION_NAME:
            parent = parent.parent if parent.attached else None
        require(parent is not None, "belongs inside a 'simt.kernel'")

    @staticmethod
    def exists_on(target: Target) -> bool:
        return True

    def check_within(self, kernel: Kernel, target: Target) -> None:
        """Rules that depend on the kernel or its target, which are checked after the op's own."""


class WarpgroupOp(ThreadOp):
    """An op that came with warpgroups."""

    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.warpgroup_mma is not None


class TmaOp(ThreadOp):
    """An op that came with the tensor memory accelerator."""

    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.transport == "tma"


def require_warpgroups(kernel: Kernel) -> None:
    require(kernel.threads % 128 == 0, f"needs a kernel of whole warpgroups, found {kernel.threads} threads")
