"""The AMD target: its rules, its kernels' attributes, and code objects."""

import math
import re
from collections.abc import Callable
from functools import partial

from trilith.dialect import simt
from trilith.dialect.definition import InvalidError, require
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.scalars import integer
from trilith.dialect.structure import name_of, producer
from trilith.dialect.targets import Target
from trilith.lowering.amd import memory, threads
from trilith.lowering.amd.linker import find_linker, link
from trilith.lowering.amd.races import find_races
from trilith.lowering.llvm import arithmetic, control
from trilith.lowering.llvm.backend import Backend, MachineCode
from trilith.lowering.llvm.builder import attribute
from trilith.lowering.llvm.codegen import has_llvm_20, optimise
from trilith.lowering.llvm.registers import round_separately

_RULES = arithmetic.RULES | control.RULES | threads.RULES | memory.RULES
_PORTABLE_RULES = _RULES | threads.PORTABLE_RULES | memory.PORTABLE_RULES
_SIMDS, _MOST_WAVES = 4, 8  # in a compute unit, and on each of its SIMDs
# LLVM would pair 8-byte LDS reads into ds_read2, which has half their bandwidth and other bank conflicts.
# The chip drops some sums of one form of v_pk_fma_f32 (rocMLIR PR 2459).
_FEATURES = "-load-store-opt,-packed-fp32-ops"
_ACCESS_TYPES = ("i8", "i16", "i32", "vector<2xi32>", "vector<4xi32>")
_KERNEL_CONVENTION = "#llvm.cconv<amdgpu_kernelcc>"


def amd_backend(target: Target) -> Backend:
    return Backend(
        dialect="rocdl",
        rules=_PORTABLE_RULES if target.portable else _RULES,
        round_pair=round_separately,  # LLVM finds v_cvt_pk_bf16_f32 by itself.
        function_attributes=partial(_function_attributes, target),
        declare_shared=_declare_shared,
        allowed=_ALLOWED,
        check_function=_check_function,
        generate=partial(_generate, target.chip),
    )


def _function_attributes(target: Target, kernel: simt.Kernel) -> dict[str, ir.Attribute]:
    waves = min(math.ceil(kernel.resident * kernel.threads / target.lanes / _SIMDS), _MOST_WAVES)
    settings = {"amdgpu-flat-work-group-size": f"{kernel.threads},{kernel.threads}", "amdgpu-waves-per-eu": str(waves)}
    pairs = [ir.ArrayAttr.get([ir.StringAttr.get(text) for text in pair]) for pair in settings.items()]
    return {"CConv": attribute(_KERNEL_CONVENTION), "passthrough": ir.ArrayAttr.get(pairs)}


def _declare_shared(size: int) -> dict[str, ir.Attribute]:
    """Static, so that LLVM knows how many workgroups fit. The launch asks for no dynamic bytes."""
    return {
        "global_type": ir.TypeAttr.get(upstream("llvm").ArrayType.get(integer(8), size)),
        "linkage": attribute("#llvm.linkage<internal>"),
    }


def _check_function(function: ir.OpView) -> None:
    require(function.attributes["CConv"] == attribute(_KERNEL_CONVENTION), "needs the convention amdgpu_kernelcc")


def _check_intrinsic(op: ir.OpView) -> None:
    name = op.attributes["intrin"].value
    require(name == threads.DISPATCH_POINTER, f"calls '{name}', which is not known to compile")


def _check_access(op: ir.OpView) -> None:
    loads = name_of(op) == "llvm.load"
    spaces = (0, 1, 3, 4) if loads else (0, 1, 3)
    space = op.operands[0 if loads else 1].type.address_space
    require(space in spaces, f"cannot reach address space {space}")
    require(op.attributes["ordering"].value == 0, "must not be atomic")


def _require_scope(op: ir.OpView, expected: str) -> None:
    scope = op.attributes["syncscope"].value if "syncscope" in op.attributes else None
    require(scope == expected, f"needs the scope '{expected}', found {scope!r}")


def _check_atomic(op: ir.OpView) -> None:
    types = (str(operand.type) for operand in op.operands)
    found = (op.attributes["bin_op"].value, op.attributes["ordering"].value, *types)
    expected = (memory.ATOMIC_ADD, memory.RELAXED, "!llvm.ptr<1>", "i32")
    require(found == expected and "alignment" not in op.attributes, "must be a relaxed add to an i32 in global memory")
    _require_scope(op, "agent")


def _check_direct_load(op: ir.OpView) -> None:
    size = producer(op.operands[2])
    is_constant = size is not None and name_of(size) == "llvm.mlir.constant"
    require(is_constant and size.attributes["value"].value == memory.COPY_BYTES, f"must copy {memory.COPY_BYTES} bytes")


def _check_gather(op: ir.OpView) -> None:
    found = op.attributes["size"].value, op.attributes["offset"].value
    require(found == (memory.COPY_BYTES, 0), f"must copy {memory.COPY_BYTES} bytes, with no offset")


def _check_assembly(op: ir.OpView) -> None:
    """llvmlite has no parser for AMD assembly, and ends the process when it needs one."""
    require(not op.attributes["asm_string"].value, "must have no text")
    found = op.attributes["constraints"].value, *(str(value.type) for value in (*op.operands, *op.results))
    plain = "operand_attrs" not in op.attributes and "asm_dialect" not in op.attributes
    known = found in ((threads.KEEP, "f32"), (threads.OBSCURE, "i32", "i32"))
    require(plain and known, "must only read an f32, or pass an i32 through")


def _check_buffer_store(op: ir.OpView) -> None:
    found = op.operands[0].type
    require(str(found) in _ACCESS_TYPES, f"must store {' or '.join(_ACCESS_TYPES)}, found {found}")


def _gives(*types: str) -> Callable[[ir.OpView], None]:
    def check(op: ir.OpView) -> None:
        require(str(op.result.type) in types, f"must give {' or '.join(types)}, found {op.result.type}")

    return check


_ALLOWED: dict[str, Callable[[ir.OpView], None] | None] = {
    "llvm.atomicrmw": _check_atomic,
    "llvm.call_intrinsic": _check_intrinsic,
    "llvm.fence": partial(_require_scope, expected="wavefront"),
    "llvm.inline_asm": _check_assembly,
    "llvm.load": _check_access,
    "llvm.store": _check_access,
    "rocdl.ballot": _gives("i64"),
    "rocdl.ds.read.tr16.b64": _gives("vector<4xf16>", "vector<4xbf16>", "vector<4xi16>"),
    "rocdl.ds_bpermute": _gives("i32"),
    "rocdl.ds_swizzle": _gives("i32"),
    "rocdl.exp2": _gives("f32"),
    "rocdl.global.load.lds": _check_gather,
    "rocdl.log": _gives("f32"),
    "rocdl.make.buffer.rsrc": _gives("!llvm.ptr<8>"),
    "rocdl.rsq": _gives("f32"),
    "rocdl.sqrt": _gives("f32"),
    "rocdl.mfma.f32.16x16x32.bf16": _gives("vector<4xf32>"),
    "rocdl.mfma.f32.16x16x32.f16": _gives("vector<4xf32>"),
    "rocdl.mfma.f32.16x16x4f32": _gives("vector<4xf32>"),
    "rocdl.mfma.f32.32x32x16.bf16": _gives("vector<16xf32>"),
    "rocdl.mfma.f32.32x32x16.f16": _gives("vector<16xf32>"),
    "rocdl.permlane16.swap": None,
    "rocdl.permlane32.swap": None,
    "rocdl.raw.ptr.buffer.load": _gives(*_ACCESS_TYPES),
    "rocdl.raw.ptr.buffer.load.lds": _check_direct_load,
    "rocdl.raw.ptr.buffer.store": _check_buffer_store,
    "rocdl.readfirstlane": _gives("i32", "i64"),
    "rocdl.s.barrier": None,
    "rocdl.s.setprio": None,
    "rocdl.s.waitcnt": None,
    "rocdl.sched.barrier": None,
    "rocdl.update.dpp": _gives("i32"),
    "rocdl.wave.barrier": None,
    "rocdl.workgroup.id.x": _gives("i32"),
    "rocdl.workitem.id.x": _gives("i32"),
}


def _generate(cpu: str, name: str, source: str) -> MachineCode:
    if has_llvm_20():  # The waits that `memory` places are right only for the way in which LLVM 22 counts.
        raise RuntimeError(f"found llvmlite 0.47, but {cpu} code needs the LLVM of a later one: install llvmlite>=0.48")
    linker = find_linker()
    with optimise(source, "amdgcn-amd-amdhsa", cpu, _FEATURES, reloc="pic") as optimised:
        assembly, object_file = optimised.assembly(), optimised.object_file()
    if races := find_races(assembly):
        raise InvalidError(f"would touch a register before its load has arrived, in: {'; '.join(races)}")
    # Kernels have no stack variables, so their private memory is all spills.
    registers, spill_bytes = _metadata(assembly, "vgpr_count"), _metadata(assembly, "private_segment_fixed_size")
    return MachineCode(name, assembly, link(linker, object_file), registers, spill_bytes)


def _metadata(assembly: str, key: str) -> int:
    """A figure from the note that describes the kernel in its code object."""
    (figure,) = re.findall(rf"^[ -]+\.{key}: +(\d+)$", assembly, re.MULTILINE)
    return int(figure)
