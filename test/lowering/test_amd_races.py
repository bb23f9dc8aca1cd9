"""No gfx950 kernel touches a register before its load has arrived, and the check for that can fail."""

import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from test.lowering import headline
from test.lowering.machine_faults import machine_code, straddling_boxes
from test.torch.public_calls import CALLS
from test.torch.test_every_op import operator_calls
from trilith import kda, lowering, nsa
from trilith._driver import builder
from trilith._driver.padding import Padding
from trilith._torch.registration import OPERATORS
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.errors import CompileError
from trilith.dialect.parsing import parse_module
from trilith.dialect.structure import outer_ops_of
from trilith.dspark._operators import NOMINATE
from trilith.lowering.amd.races import find_races
from trilith.lowering.machine_code import assemble
from trilith.lowering.pipeline import lower

LDS, OTHER_LDS, SCALAR = "ds_read_b32 v4, v0", "ds_write_b32 v0, v1", "s_load_dwordx2 s[4:5], s[0:1], 0x0"
GLOBAL, STORE = "buffer_load_dwordx4 v[2:5], v0, s[8:11], 0 offen", "global_store_dword v[0:1], v6, off"
GATHER, DIRECT = "global_load_lds_dwordx4 v[6:7], off", "buffer_load_dwordx4 v6, s[8:11], 0 offen lds"
USE, OVERWRITE, SCALAR_USE = "v_add_u32_e32 v9, v4, v1", "v_mov_b32_e32 v4, 0", "s_add_i32 s6, s5, 1"


def wait(counter, left):
    return f"s_waitcnt {counter}cnt({left})"


LONG_JUMP = "s_getpc_b64 s[2:3]", "s_add_u32 s2, s2, (.LBB0_2-.Lpost_getpc0)&4294967295", "s_setpc_b64 s[2:3]"
FRAGMENTS = {
    "no wait": ([LDS, USE, USE], [USE]),
    "an overwrite": ([GLOBAL, OVERWRITE], [OVERWRITE]),
    "an address": ([LDS, "ds_read_b32 v5, v4"], ["ds_read_b32 v5, v4"]),
    "an accumulator": (["ds_read_b64 a[2:3], v0", "v_accvgpr_read_b32 v1, a3"], ["v_accvgpr_read_b32 v1, a3"]),
    "the other counter": ([GLOBAL, wait("lgkm", 0), USE], [USE]),
    "a counted wait": ([LDS, OTHER_LDS, wait("lgkm", 1), USE], []),
    "a loose wait": ([LDS, OTHER_LDS, wait("lgkm", 2), USE], [USE]),
    "a gather does not count as LDS": ([LDS, GATHER, wait("lgkm", 1), USE], [USE]),
    "all global accesses count": ([GLOBAL, GATHER, DIRECT, STORE, wait("vm", 3), USE], []),
    "a direct load fills no register": ([GATHER, DIRECT, STORE], []),
    "scalar loads overtake each other": (
        [SCALAR, "s_load_dword s7, s[0:1]", wait("lgkm", 1), SCALAR_USE],
        [SCALAR_USE],
    ),
    "LDS overtakes a scalar load": ([SCALAR, OTHER_LDS, wait("lgkm", 1), SCALAR_USE], [SCALAR_USE]),
    "a scalar load overtakes LDS": ([LDS, SCALAR, wait("lgkm", 1), USE], [USE]),
    "a drained counter": ([LDS, SCALAR, "s_waitcnt vmcnt(3) lgkmcnt(0)", USE, SCALAR_USE], []),
    "loads in order may share a register": ([GLOBAL, GLOBAL, wait("vm", 0), USE], []),
    "loads of two counters may not": ([GLOBAL, LDS], [LDS]),
    "a flat load needs both": (["flat_load_dword v4, v[0:1]", wait("vm", 0), USE], [USE]),
    "an atomic that returns": (["global_atomic_add v4, v[0:1], v2, off sc0", USE], [USE]),
    "one that does not": (["global_atomic_add v[4:5], v2, off", USE], []),
    "a skipped wait": ([LDS, "s_cbranch_scc1 .LBB0_1", wait("lgkm", 0), ".LBB0_1:", USE], [USE]),
    "a skipped access": ([GLOBAL, "s_cbranch_execz .LBB0_1", STORE, ".LBB0_1:", wait("vm", 1), USE], [USE]),
    "the next turn of a loop": ([".LBB0_1:  ; a loop", USE, LDS, "s_cbranch_scc1 .LBB0_1"], [USE]),
    "a jump over a use": ([LDS, "s_branch .LBB0_2", USE, ".LBB0_2:", wait("lgkm", 0), USE], []),
    "a long jump": ([LDS, *LONG_JUMP, wait("lgkm", 0), ".LBB0_2:", USE], [USE]),
}


@pytest.mark.parametrize("name", FRAGMENTS)
def test_the_counters_are_the_chips(name):
    lines, races = FRAGMENTS[name]
    assert find_races("\n\t".join([*lines, "s_endpgm"])) == races


@pytest.mark.slow
@pytest.mark.iree
def test_a_gather_without_its_waits_does_not_compile(monkeypatch, tmp_path):
    program = headline.programs("nsa_decoding", "gfx950")[-1]
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))  # The cache cannot know of the next line.
    monkeypatch.setattr("trilith.lowering.amd.memory._with_no_lds_access_in_flight", nullcontext)
    with pytest.raises(CompileError, match="would touch a register before its load has arrived, in: v_"):
        machine_code(program, {"nsa_decode_scan"})


def rare_calls(empty):
    """What reaches the kernels that the public calls do not, at their small sizes."""
    q, v = (empty(1, 4096, heads, 128, requires_grad=True) for heads in (1, 2))
    output, _ = kda.chunk_kda(q, q, v, v, v[..., 0], use_qk_l2norm_in_kernel=True)
    output.backward(torch.empty_like(output))
    q, k = (empty(1, 4096, heads, 64, requires_grad=True) for heads in (4, 1))  # a group that has the keys outermost
    output = nsa.parallel_nsa(q, k, k, block_indices=empty(1, 4096, 1, 4, dtype=torch.int32))
    output.backward(torch.empty_like(output))
    operators = {operator.name: op for op, operator in OPERATORS.items()}
    base, table, projection = empty(2, 3, 136), empty(136, 32), empty(32, 136)
    sampling = empty(2, dtype=torch.float32), empty(1, dtype=torch.int64)
    operators[NOMINATE.name](base, table[:2], projection, *sampling, 1, 136, None, None, 300, True)
    Padding(*[empty(2, 3, dtype=torch.int64)] * 3).back(base)


# Only IR that uses their results keeps these ops from fusing.
UNFUSED = """
!q = tensor<?x?x2x64xf16>
func.func @main(%q: !q, %beta: tensor<?x?x2xf16>) -> (!q, tensor<?x?x2xf32>) {
  %unit = "kda.normalize"(%q) : (!q) -> !q
  %strength = "kda.strength"(%beta) {beta_form = "sigmoid"} : (tensor<?x?x2xf16>) -> tensor<?x?x2xf32>
  return %unit, %strength : !q, tensor<?x?x2xf32>
}"""
NOT_ON_GFX950 = {"nsa_merge_lists"}


def composite_sources(monkeypatch, compile_all):
    sources = {}

    def noting(key, build, *_):
        sources.setdefault(key, build)
        return SimpleNamespace(_updates={})

    with monkeypatch.context() as patch:
        patch.setattr(builder, "tuned_program", noting)
        compile_all()
    return [build() for build in sources.values()]


def with_only_new_kernels(source, known):
    """A module of the tile stage, less the kernels whose names are `known`. It adds the names of the others."""
    module = parse_module(source, "<built>")
    lower(module, "tile", "gfx950")
    for kernel in outer_ops_of(module, tile.Kernel):
        # On purpose, the join reads k and v from before their starts: three boxes in the fused step.
        assert straddling_boxes(kernel) == (3 if "kda_join" in kernel.sym_name else 0), kernel.sym_name
        if (name := re.sub(r"_\d+$", "", kernel.sym_name)) in known:
            launches = [each for each in outer_ops_of(module, tile.Launch) if each.kernel == kernel.sym_name]
            for op in (*launches, kernel):
                op.operation.erase()
        known.add(name)
    return module


@pytest.mark.slow
@pytest.mark.iree
def test_no_kernel_beyond_the_headline_ones_has_a_race(monkeypatch):
    """The back end checks whatever it compiles, so `test_tuned_kernels.py` and `test_every_schedule.py` do the rest."""

    def tuned():
        for name in headline.WORKLOADS:
            headline.programs(name, "gfx950")

    def others():
        headline.compile_calls(rare_calls, "gfx950")
        for operator, fields in (each for call in CALLS if call.is_op for each in operator_calls(call)):
            operator.compile(operator, fields, "gfx950")

    known, read = set(), 0
    with mlir_context():
        for source in composite_sources(monkeypatch, tuned):
            with_only_new_kernels(source, known)
        tuned_kernels = len(known)
        for source in (UNFUSED, *composite_sources(monkeypatch, others)):
            if outer_ops_of(module := with_only_new_kernels(source, known), tile.Kernel):
                lower(module, "llvm")
                for code in assemble(module):
                    assert (find_races(code.assembly), re.findall(r"v_pk_\w+_f32", code.assembly)) == ([], [])
                    read += 1
    assert read == len(known) - tuned_kernels
    bodies = "".join(path.read_text() for path in Path(lowering.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'host\.kernel\(\s*"(\w+)"', bodies)) - known == NOT_ON_GFX950, "add a call that launches it"
