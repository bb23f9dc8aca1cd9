"""What it takes to get as good PTX from LLVM 20. The serving engines' numba needs llvmlite 0.47, which has it."""

import re
from itertools import count

_RENAMED = {
    " nocreateundeforpoison": "",
    "@llvm.nvvm.barrier.cta.sync.aligned.all(": "@llvm.nvvm.bar.sync(",
    "@llvm.nvvm.ex2.approx.ftz.f32(": "@llvm.nvvm.ex2.approx.ftz.f(",
}
# LLVM 20's intrinsic for this has no immediate operands.
_COUNTED_BARRIER = re.compile(r"@llvm\.nvvm\.barrier\.cta\.sync\.aligned\.count\(i32 (\d+), i32 (\d+)\)")
_BOUNDS = {"nvvm.maxntid": "maxntidx", "nvvm.minctasm": "minctasm"}  # an attribute, and its annotation
_STEP = "getelementptr i8, ptr addrspace(1)"


def rewrite_ir(llvm_ir: str) -> str:
    """Takes the module of one kernel, as it was exported."""
    for new, old in _RENAMED.items():
        llvm_ir = llvm_ir.replace(new, old)
    llvm_ir = _COUNTED_BARRIER.sub(r'asm sideeffect "bar.sync \1, \2;", "~{memory}"()', llvm_ir)
    return _split_offsets(llvm_ir) + _annotations(llvm_ir)


def rewrite_ptx(ptx: str) -> str:
    """Kernels' arithmetic has the flag `contract`, yet LLVM 20 names a rounding, which forbids ptxas to fuse it.

    A tab ahead of the operands tells LLVM's own instructions from inline assembly.
    """
    return re.sub(r"(?m)^(\t(?:add|sub|mul))\.rn(?=\.\w+ \t)", r"\1", ptx)


def _split_offsets(llvm_ir: str) -> str:
    """Steps a pointer by each term of a sum in turn, so that the invariant terms leave a loop.

    LLVM 22 does this by itself. LLVM 20 first turns such a sum into an `or`, which it then cannot take apart.
    """
    sums, numbers = {total: terms for total, *terms in re.findall(r"(%\d+) = add i64 (\S+), (\S+)", llvm_ir)}, count()

    def steps(result: str, base: str, offset: str) -> str:
        if offset not in sums:
            return f"{result} = {_STEP} {base}, i64 {offset}"
        (first, second), halfway = sums[offset], f"%step{next(numbers)}"
        return f"{steps(halfway, base, first)}\n  {steps(result, halfway, second)}"

    return re.sub(rf"(%\d+) = {re.escape(_STEP)} (%\d+), i64 (%\d+)", lambda found: steps(*found.groups()), llvm_ir)


def _annotations(llvm_ir: str) -> str:
    """LLVM 20 passes over NVVM's attributes in silence, and looks for the same facts in metadata."""
    [(kernel, parameters)] = re.findall(r"(?m)^define [^@]*(@[^(]+)\((.*)\) ", llvm_ir)
    settings = re.findall(r'"(nvvm\.\w+)"="(\d+)"', llvm_ir)
    facts = [f"ptr {kernel}", *(f'!"{_BOUNDS[name]}", i32 {value}' for name, value in settings if name in _BOUNDS)]
    if constants := [f"i32 {n}" for n, each in enumerate(parameters.split(", "), 1) if "nvvm.grid_constant" in each]:
        facts.append(f'!"grid_constant", !{{{", ".join(constants)}}}')
    number = 1 + max(map(int, re.findall(r"(?m)^!(\d+) = ", llvm_ir)), default=0)
    return f"!nvvm.annotations = !{{!{number}}}\n!{number} = !{{{', '.join(facts)}}}\n"
