"""Rules for barriers, fences, mbarriers, flags, and the order of grids."""

from trilith.dialect import simt
from trilith.dialect.mlir import ir
from trilith.lowering.llvm.kernel import KernelBuilder, Rules
from trilith.lowering.nvidia.inline_ptx import Instruction
from trilith.lowering.nvidia.threads import ALL_LANES

RULES = Rules()


@RULES.lowers("simt.barrier")
def _barrier(kernel: KernelBuilder, op: simt.Barrier) -> None:
    operands = [op.id] if op.threads == kernel.threads else [op.id, op.threads]
    segments = ir.DenseI32ArrayAttr.get([1, len(operands) - 1])
    kernel.effect("nvvm.barrier", *map(kernel.integer, operands), operandSegmentSizes=segments)


@RULES.lowers("simt.team_barrier")
def _team_barrier(kernel: KernelBuilder, op: simt.TeamBarrier) -> None:
    ptx = Instruction(kernel)
    ptx.emit(f"bar.sync {ptx.read(kernel.registers.scalar(op.id))}, {op.threads};")


@RULES.lowers("simt.warp_barrier")
def _warp_barrier(kernel: KernelBuilder, op: simt.WarpBarrier) -> None:
    kernel.effect("nvvm.bar.warp.sync", kernel.integer(ALL_LANES))


@RULES.lowers("simt.proxy_fence")
def _proxy_fence(kernel: KernelBuilder, op: simt.ProxyFence) -> None:
    Instruction(kernel).emit("fence.proxy.async.shared::cta;")


@RULES.lowers("simt.mbarrier_init")
def _mbarrier_init(kernel: KernelBuilder, op: simt.MbarrierInit) -> None:
    ptx = Instruction(kernel)
    ptx.emit(f"mbarrier.init.shared::cta.b64 {ptx.shared(op.address)}, {op.count};")


@RULES.lowers("simt.mbarrier_init_fence")
def _mbarrier_init_fence(kernel: KernelBuilder, op: simt.MbarrierInitFence) -> None:
    Instruction(kernel).emit("fence.mbarrier_init.release.cluster;")


@RULES.lowers("simt.mbarrier_expect")
def _mbarrier_expect(kernel: KernelBuilder, op: simt.MbarrierExpect) -> None:
    ptx = Instruction(kernel)
    ptx.emit(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, {ptx.shared(op.address)}, {op.bytes};")


@RULES.lowers("simt.mbarrier_arrive")
def _mbarrier_arrive(kernel: KernelBuilder, op: simt.MbarrierArrive) -> None:
    ptx = Instruction(kernel)
    ptx.emit(f"mbarrier.arrive.shared::cta.b64 _, {ptx.shared(op.address)};")


@RULES.lowers("simt.mbarrier_wait")
def _mbarrier_wait(kernel: KernelBuilder, op: simt.MbarrierWait) -> None:
    """The loop stays inside the assembly, where LLVM cannot move code into it. The braces make its label local."""
    ptx = Instruction(kernel)
    operands = f"{ptx.shared(op.address)}, {ptx.read(kernel.registers.scalar(op.parity))}"
    ptx.emit(
        f"{{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, {operands}; @!done bra retry; }}"
    )


@RULES.lowers("simt.flag_raise")
def _flag_raise(kernel: KernelBuilder, op: simt.FlagRaise) -> None:
    ptx = Instruction(kernel)
    ptx.emit(f"{ptx.guard(op.mask)}st.release.gpu.global.b32 {ptx.global_(op.buffer, op.offset)}, 1;")


@RULES.lowers("simt.flag_wait")
def _flag_wait(kernel: KernelBuilder, op: simt.FlagWait) -> None:
    ptx = Instruction(kernel)
    load = f"{ptx.guard(op.mask)}ld.acquire.gpu.global.b32 flag, {ptx.global_(op.buffer, op.offset)};"
    start = ".reg .b32 flag; .reg .pred low; mov.b32 flag, 1;"
    ptx.emit(f"{{ {start} retry: {load} setp.eq.b32 low, flag, 0; @low bra retry; }}")


@RULES.lowers("simt.global_proxy_fence")
def _global_proxy_fence(kernel: KernelBuilder, op: simt.GlobalProxyFence) -> None:
    Instruction(kernel).emit("fence.proxy.async.global;")


@RULES.lowers("simt.grid_wait")
def _grid_wait(kernel: KernelBuilder, op: simt.GridWait) -> None:
    Instruction(kernel).emit("griddepcontrol.wait;")


@RULES.lowers("simt.launch_dependents")
def _launch_dependents(kernel: KernelBuilder, op: simt.LaunchDependents) -> None:
    Instruction(kernel).emit("griddepcontrol.launch_dependents;")
