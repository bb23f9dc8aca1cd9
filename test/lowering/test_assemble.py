"""LLVM ends the process on what it cannot compile, so edited llvm-stage IR has to be refused before LLVM sees it."""

import pytest

from trilith.dialect.context import mlir_context
from trilith.dialect.errors import CompileError
from trilith.dialect.parsing import located_errors, parse_module
from trilith.lowering.machine_code import assemble

ARGUMENTS = "(%p: !llvm.ptr<1>, %i: i32, %x: f32)"
SHARED = "llvm.mlir.global external @shared() {addr_space = 3 : i32} : !llvm.array<0 x i8>"
USE_SHARED = "%0 = llvm.mlir.addressof @shared : !llvm.ptr<3>"


def function(target, body="", name="k"):
    if target == "gfx950":
        return f"llvm.func amdgpu_kernelcc @{name}{ARGUMENTS} {{\n{body}\nllvm.return\n}}"
    return f"llvm.func @{name}{ARGUMENTS} attributes {{nvvm.kernel}} {{\n{body}\nllvm.return\n}}"


def assemble_text(target, contents, nested="device"):
    source = f'module attributes {{trilith.target = "{target}"}} {{ module @{nested} {{\n{contents}\n}} }}'
    with mlir_context(), located_errors():
        return assemble(parse_module(source, "edited.mlir"))


def test_each_kernel_is_compiled_alone():
    first, second = assemble_text("sm_80", function("sm_80", name="first") + function("sm_80", name="second"))
    assert (first.name, second.name) == ("first", "second")
    assert ".entry first(" in first.assembly and "second" not in first.assembly


def inline(text, constraints):
    return f'llvm.inline_asm has_side_effects "{text}", "{constraints}" %i : (i32) -> ()'


@pytest.mark.parametrize(
    ("target", "body", "message"),
    [
        ("sm_80", "%0 = llvm.intr.exp(%x) : (f32) -> f32", "is not known to compile for sm_80"),
        ("sm_80", "%0 = nvvm.elect.sync -> i1", "is not known to compile for sm_80"),
        ("sm_80", "%0 = llvm.fpext %x : f32 to f64", "uses f64"),
        ("sm_75", "%0 = llvm.fptrunc %x : f32 to bf16", "uses bf16"),
        ("sm_80", "%0 = llvm.mlir.constant(dense<1.0> : vector<2xf32>) : vector<2xf32>", "must be a scalar"),
        ("sm_80", inline("", "r,r"), "needs 1 constraints, found 2"),
        ("sm_80", inline("", "v"), "needs the constraint 'r' for i32, found 'v'"),
        ("sm_80", inline("$1", "r"), r"has 1 operands, found '\$1'"),
        ("gfx950", "%0 = llvm.intr.tanh(%x) : (f32) -> f32", "is not known to compile for gfx950"),
        ("gfx950", inline("s_nop 0", "v"), "must have no text"),
        ("gfx950", inline("", "q"), "must only read an f32, or pass an i32 through"),
        ("gfx950", 'llvm.call_intrinsic "llvm.amdgcn.asyncmark"() : () -> ()', "calls 'llvm.amdgcn.asyncmark'"),
        ("gfx950", "llvm.store %i, %p atomic seq_cst {alignment = 4} : i32, !llvm.ptr<1>", "must not be atomic"),
        ("gfx950", "%a = llvm.atomicrmw nand %p, %i monotonic : !llvm.ptr<1>, i32", "must be a relaxed add"),
        ("gfx950", "%a = llvm.atomicrmw add %p, %i monotonic : !llvm.ptr<1>, i32", "needs the scope 'agent'"),
        ("gfx950", 'llvm.fence syncscope("galaxy") acquire', "needs the scope 'wavefront'"),
    ],
)
def test_an_op_is_refused_at_its_line(target, body, message):
    with pytest.raises(CompileError, match=rf"edited.mlir:3:\d+: error: .*{message}"):
        assemble_text(target, function(target, body))


@pytest.mark.parametrize(
    ("target", "contents", "message"),
    [
        ("sm_80", "llvm.func @elsewhere()", "is an undefined symbol"),
        ("sm_80", function("sm_80", name='"a b"'), "has the name 'a b'"),
        ("sm_80", function("gfx950"), "needs the attribute 'nvvm.kernel'"),
        ("gfx950", function("sm_80"), "needs the convention amdgpu_kernelcc"),
        ("sm_80", "func.func private @f()", "does not belong among the kernels"),
        ("gfx950", SHARED + function("gfx950", USE_SHARED), "needs the linkage"),
        ("sm_80", SHARED.replace("<0", "<16") + function("sm_80", USE_SHARED), "needs the global_type"),
        ("sm_80", (SHARED + function("sm_80", USE_SHARED)).replace("3", "1").replace("12", "32"), "not shared memory"),
        ("sm_80", (SHARED + function("sm_80", USE_SHARED)).replace("@shared", '@"a b"'), "has the name 'a b'"),
    ],
)
def test_a_symbol_is_refused(target, contents, message):
    with pytest.raises(CompileError, match=message):
        assemble_text(target, contents)


def test_the_kernels_must_be_in_their_module():
    with pytest.raises(CompileError, match="needs the kernels in a nested 'module @device'"):
        assemble_text("sm_80", function("sm_80"), nested="other")
