"""The faults that cost speed, as a kernel's scheduled IR and its machine code show them."""

import re
from collections import ChainMap
from dataclasses import replace

import numpy as np
import pytest

from test.lowering.amd_assembly import counted_waits, flow, prefetching_loops
from test.lowering.loops import main_loops
from test.lowering.sass import sass_flow
from trilith._emulator.banks import count_conflicts
from trilith._runtime import Program, cache
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.packing import unpack
from trilith.dialect.parsing import parse_verified
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import ancestors, ops_of, target_of, walk
from trilith.dialect.tile.signs import may_straddle
from trilith.dialect.tile.types import element_type, shared_layout
from trilith.lowering.kernelwise import link
from trilith.lowering.nvidia.ptxas import PtxasReport, find_ptxas, run_ptxas
from trilith.passes.rewriting import is_loop
from trilith.passes.tile.shared_memory import moves_of

SHARED_KB = {"sm_90a": 227, "sm_80": 99, "sm_75": 64, "gfx950": 160}
MOST_SPILLED_BYTES = 256
MATRIX_INSTRUCTIONS = {"wgmma": "wgmma.mma_async", "m16n8k": "mma.sync", "mfma": "v_mfma_f32"}

needs_ptxas = pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas")


def needs_assembler(target):
    return pytest.mark.iree if target == "gfx950" else needs_ptxas


def bank_conflicts(kernel):
    """The extra passes, by the emulator's model, in loops and anywhere in a kernel that has a product."""
    lanes, passes, everywhere = target_of(kernel).lanes, 0, bool(ops_of(kernel, tile.Mma))
    for op in walk(kernel):
        for move in moves_of(op) if everywhere or any(map(is_loop, ancestors(op))) else ():
            access, width = move.plan(shared_layout(move.shared)), element_bytes(element_type(move.shared))
            addresses = np.array(access.addresses.image()[:lanes]) * width
            conflicts = count_conflicts(np.arange(lanes), addresses, access.lane_bytes, lanes, move.writes)
            passes += conflicts * (move.layout.count >> len(access.group))
    return passes


def products_off_the_matrix_units(kernel, assembly):
    stems = [stem for stem, mnemonic in MATRIX_INSTRUCTIONS.items() if mnemonic in assembly]
    return sum(
        op.instruction == "fma" or not op.machine_instruction.startswith(tuple(stems))
        for op in ops_of(kernel, tile.Mma)
    )


def straddling_boxes(kernel):
    """Each takes more checks, and with a limit no TMA. `tile.unsigned` says that an origin is not negative."""
    return sum(may_straddle(view, axis) for view in ops_of(kernel, tile.View) for axis in range(len(view.extents)))


def accesses_ahead_of_the_wait(kernel, ptx):
    """Those that stand before it, unless the body placed it, and the non-coherent loads, which ptxas may move there."""
    before, _, after = ptx.partition("griddepcontrol.wait;")
    before = "" if ops_of(kernel, tile.AwaitPrevious) else before
    return len(re.findall(r"\b(?:ld|st|atom|cp)\.\S*global", before)) + after.count("ld.global.nc")


def ptxas_report(ptx, target):
    """Without the cubin. Many programs have a kernel in common, and ptxas takes longer than LLVM."""
    key = ("ptxas", find_ptxas(), target, ptx)
    return PtxasReport(**cache.fetch(key, lambda: vars(replace(run_ptxas(ptx, target), cubin=None))))


def spill_faults(spilled, read_flow):
    """A few bytes outside the main loops cost less than most ways to avoid them."""
    loops = "\n".join(main_loops(read_flow())) if spilled else ""
    return {
        "spills in a main loop": len(re.findall(r"\b(?:STL|LDL|scratch_)", loops)),
        "spilled bytes too many": max(spilled - MOST_SPILLED_BYTES, 0),
    }


def nvidia_faults(kernel, code, target):
    report = ptxas_report(code.assembly, target)
    return spill_faults(max(report.spill_bytes, report.stack_bytes), lambda: sass_flow(code.assembly, target)) | {
        "serialised wgmma": len(report.serialised),
        "accesses ahead of the wait": accesses_ahead_of_the_wait(kernel, code.assembly) if target == "sm_90a" else 0,
    }


def amd_faults(kernel, code):
    """LLVM may tighten a counted wait or add its own, and says nothing when it does."""
    waits = [counted_waits(loop) for loop in prefetching_loops(code.assembly)]
    asked = {op.pending for op in ops_of(kernel, tile.CopyWait) if any(map(is_loop, ancestors(op)))} - {0}
    return spill_faults(code.spill_bytes, lambda: flow(code.assembly)) | {
        "loops that drain their prefetch": sum(0 in each for each in waits),
        "packed float32 instructions": len(re.findall(r"v_pk_\w+_f32", code.assembly)),
        "counted waits lost": len(asked - set().union(*waits)),
    }


def faults_of_kernel(kernel, code):
    """Figures by the kind of fault, of a kernel of the scheduled stage and its machine code."""
    target = target_of(kernel).name
    figures = amd_faults(kernel, code) if target == "gfx950" else nvidia_faults(kernel, code, target)
    figures["shared bytes too many"] = max(code.shared_bytes - SHARED_KB[target] * 1024, 0)
    figures["scalar products"] = products_off_the_matrix_units(kernel, code.assembly)
    figures["bank conflicts"] = bank_conflicts(kernel)
    figures["boxes that may straddle"] = straddling_boxes(kernel)
    return figures


def plain_name(code):
    """Without the number that tells a program's kernels of one name apart."""
    return re.sub(r"_\d+$", "", code.name)


def machine_code(program, names):
    """Of only these kernels, and so quicker than `program.kernels`."""
    lowered = program._lowered
    host, *kernels = lowered["simt"]
    chosen = [pair for pair in zip(lowered["units"], kernels, strict=True) if pair[0]["aliases"].keys() & names]
    some = {"units": [unit for unit, _ in chosen], "simt": [host, *(kernel for _, kernel in chosen)]}
    return Program(ChainMap(some, lowered)).kernels


def module_of(program, stage):
    """Of a program of kernels alone, without the time that it takes to print and parse."""
    host, *kernels = program._lowered[stage]
    return link(unpack(host), kernels)


def faults_of(program, names=None, measure=faults_of_kernel):
    """Figures by the kernel's name and what it has. `names` are those to look at, by default all."""
    faults = {}
    with mlir_context():
        module = parse_verified(program.ir("scheduled")) if names is None else module_of(program, "scheduled")
        kernels = {kernel.sym_name: kernel for kernel in ops_of(module, tile.Kernel)}
        for code in program.kernels if names is None else machine_code(program, names):
            figures = measure(kernels[code.name], code)
            faults |= {f"{plain_name(code)}: {kind}": figure for kind, figure in figures.items() if figure}
    return faults
