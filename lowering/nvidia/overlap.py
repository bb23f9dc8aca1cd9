"""Keeping arithmetic in the shadow of a running wgmma.

A kernel body puts a softmax ahead of a wait so that it overlaps the product waited for. The wait does not depend on
it, so LLVM may sink the arithmetic below the wait, and ptxas does lift the wait above the arithmetic.
"""

from itertools import takewhile

from trilith.dialect import simt
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer, is_float
from trilith.dialect.structure import name_of, users, walk
from trilith.lowering.llvm.kernel import KernelBuilder
from trilith.lowering.llvm.registers import Element, Half, bytes_of
from trilith.lowering.nvidia.inline_ptx import Instruction
from trilith.passes.rewriting import ops_before


def finish_arithmetic(kernel: KernelBuilder, wait: simt.WarpgroupWait) -> None:
    if registers := _computed_for_later(kernel, _shadow_of(wait)):
        compute_by_now(kernel, registers)


def compute_by_now(kernel: KernelBuilder, registers: list[Value]) -> None:
    """LLVM sees an instruction that reads the registers. ptxas sees pmevent, across which it schedules nothing."""
    ptx = Instruction(kernel)
    ptx.reads(registers)
    ptx.emit("pmevent 0;")


def _shadow_of(wait: simt.WarpgroupWait) -> list[ir.OpView]:
    """The ops of the wait's block that follow the last commit or wait before it."""
    shadow = takewhile(lambda op: not isinstance(op, simt.WarpgroupCommit | simt.WarpgroupWait), ops_before(wait))
    return list(shadow)[::-1]


def _computed_for_later(kernel: KernelBuilder, ops: list[ir.OpView]) -> list[Value]:
    """The registers that the float arithmetic among `ops` fills, and that are read after all of them."""
    within = {inner.operation for op in ops for inner in (op, *walk(op))}
    computed: set[Element] = set()
    live: list[Element] = []
    for op in ops:
        name = name_of(op)
        for result in op.results:
            if not is_float(result.type):
                continue
            # Other ops may only pass on the registers of a pending product, which nothing may read.
            if name.startswith(("arith.", "math.")) and name != "arith.constant":
                computed.update(kernel.registers[result])
            if any(user.operation not in within for user in users(result)):
                live += kernel.registers[result]
    held = dict.fromkeys(each.pair if isinstance(each, Half) else each for each in live if each in computed)
    return [kernel.bitcast(value, integer(8 * bytes_of(value.type))) for value in held]
