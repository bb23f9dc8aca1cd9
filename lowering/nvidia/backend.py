"""The NVIDIA targets: their rules, their kernels' attributes, and PTX."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trilith.dialect import simt
from trilith.dialect.definition import require
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.scalars import integer
from trilith.dialect.targets import Target
from trilith.lowering.llvm import arithmetic, control
from trilith.lowering.llvm.backend import Backend, MachineCode
from trilith.lowering.llvm.builder import attribute, integer_attribute, pointer
from trilith.lowering.llvm.codegen import has_llvm_20, optimise
from trilith.lowering.llvm.registers import round_separately
from trilith.lowering.nvidia import llvm20, matrix, memory, threads
from trilith.lowering.nvidia import synchronization as synchronization
from trilith.lowering.nvidia.inline_ptx import check_inline_asm, mark_convergent

_RULES = arithmetic.RULES | control.RULES | threads.RULES | memory.RULES | synchronization.RULES | matrix.RULES
_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64


@dataclass(frozen=True)
class _Architecture:
    ptx_version: int  # the lowest that has every instruction used, so that old drivers load the code
    nvvm_ops: str


_TURING_OPS = "read.ptx.sreg.tid.x read.ptx.sreg.ctaid.x read.ptx.sreg.nctaid.x shfl.sync barrier bar.warp.sync "
_TURING_OPS += "ex2 log2 sqrt.approx rsqrt divf rcp.approx.ftz.f"
_AMPERE_OPS = f"{_TURING_OPS} convert.f32x2.to.f16x2 convert.f32x2.to.bf16x2 cp.async.commit.group cp.async.wait.group"
_HOPPER_OPS = f"{_AMPERE_OPS} elect.sync setmaxregister wgmma.commit.group.sync.aligned"
_ARCHITECTURES = {
    "sm_75": _Architecture(65, _TURING_OPS),
    "sm_80": _Architecture(70, _AMPERE_OPS),
    "sm_90a": _Architecture(80, _HOPPER_OPS),
}


def nvidia_backend(target: Target) -> Backend:
    architecture = _ARCHITECTURES[target.name]
    allowed: dict[str, Callable[[ir.OpView], None] | None] = {"llvm.inline_asm": check_inline_asm}
    for name in architecture.nvvm_ops.split():
        allowed[f"nvvm.{name}"] = _check_conversion if name.startswith("convert") else _check_operands
    return Backend(
        dialect="nvvm",
        rules=_RULES,
        round_pair=threads.round_together if "nvvm.convert.f32x2.to.f16x2" in allowed else round_separately,
        function_attributes=_function_attributes,
        declare_shared=_declare_shared,
        allowed=allowed,
        check_function=_check_function,
        generate=partial(_generate, target.name, architecture.ptx_version),
    )


def _function_attributes(kernel: simt.Kernel) -> dict[str, ir.Attribute]:
    # grid_constant lets TMA read the map where the launch put it, not from a copy on the stack.
    tensor_map = {
        "llvm.byval": ir.TypeAttr.get(upstream("llvm").ArrayType.get(integer(8), _TENSOR_MAP_BYTES)),
        "llvm.align": integer_attribute(_TENSOR_MAP_ALIGNMENT, 64),
        "nvvm.grid_constant": ir.UnitAttr.get(),
    }
    types = kernel.body.blocks[0].arguments.types
    return {
        "arg_attrs": ir.ArrayAttr.get([ir.DictAttr.get(tensor_map if type_ == pointer(0) else {}) for type_ in types]),
        "nvvm.kernel": ir.UnitAttr.get(),
        "nvvm.maxntid": ir.DenseI32ArrayAttr.get([kernel.threads]),
        "nvvm.minctasm": integer_attribute(kernel.resident),
    }


def _declare_shared(size: int) -> dict[str, ir.Attribute]:
    """Static shared memory stops at 48 KB, so the array is external and the launch gives its size."""
    return {
        "global_type": ir.TypeAttr.get(upstream("llvm").ArrayType.get(integer(8), 0)),
        "linkage": attribute("#llvm.linkage<external>"),
    }


def _check_function(function: ir.OpView) -> None:
    require("nvvm.kernel" in function.attributes, "needs the attribute 'nvvm.kernel'")
    require(function.attributes["CConv"] == attribute("#llvm.cconv<ccc>"), "must not name a calling convention")


def _check_operands(op: ir.OpView) -> None:
    """Several of these ops have forms on other types, which only later chips have."""
    for type_ in (operand.type for operand in op.operands):
        require(isinstance(type_, ir.F32Type | ir.IntegerType), f"takes f32 and integers only, found {type_}")


def _check_conversion(op: ir.OpView) -> None:
    nearest = op.attributes["rnd"] == attribute("#nvvm.fp_rnd_mode<rn>")
    require(nearest and op.attributes["sat"] == attribute("#nvvm.sat_mode<none>"), "must round to nearest, unsaturated")


def _generate(cpu: str, ptx_version: int, name: str, source: str) -> MachineCode:
    source = mark_convergent(llvm20.rewrite_ir(source) if has_llvm_20() else source)
    with optimise(source, "nvptx64-nvidia-cuda", cpu, f"+ptx{ptx_version}") as optimised:
        ptx = llvm20.rewrite_ptx(optimised.assembly()) if has_llvm_20() else optimised.assembly()
    require(".extern .func" not in ptx, "calls a function that nothing defines")
    return MachineCode(name, ptx, ptx.encode(), registers=None, spill_bytes=None)
