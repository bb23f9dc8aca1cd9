"""The portable gfx950 code is right, and its assembly has none of the instructions that it does without."""

import re
from functools import partial

import pytest
import torch

from test.backends import Backend
from test.dspark.markov_cases import Markov, assert_corrected
from test.kda import cases as kda_cases
from test.lowering.amd_assembly import mnemonics
from test.nsa import cases as nsa_cases
from trilith._torch import calls
from trilith.dspark import markov_logits
from trilith.kda import chunk_kda

pytestmark = [pytest.mark.slow, pytest.mark.iree]

# Each instruction that reaches memory, other lanes or the matrix unit, and those of them that portable code may have.
SPECIAL = re.compile(r"ds_|buffer_|global_|flat_|scratch_|s_(buffer_)?load|v_s?mfma|v_permlane|.*_dpp")
PORTABLE = re.compile(
    r"v_mfma_f32_16x16x32_b?f16|ds_bpermute_b32|(buffer|global|s)_load_dword(x\d+)?|(buffer|global)_store_\w+"
    r"|global_atomic_add|ds_read_[ub]\d+(_d16\w*)?|ds_write_b\d+(_d16_hi)?"
)


def markov(backend):
    arguments = Markov(dtype=torch.bfloat16).arguments()
    assert_corrected(backend.run(markov_logits, **arguments), **arguments)


RUNS = {
    "nsa": partial(nsa_cases.run_and_judge, arguments=nsa_cases.Case(keys=90, queries=3).arguments()),
    "kda": partial(kda_cases.check, op=chunk_kda, inputs=kda_cases.Case("small").inputs()),
    "markov": markov,
}


def beyond_portable(run, target):
    """Runs and judges an op, and gives what its assembly has that portable code may not."""
    calls.forget_calls()
    run(Backend("emulator", target))
    programs = [guard._program for guard in calls._guards.values()]
    assembly = [kernel.assembly for program in programs for kernel in program.kernels]
    used = set().union(*map(mnemonics, assembly))
    assert any("mfma" in name for name in used)
    direct = {"lds"} if any(re.search(r"(?m) lds$", each) for each in assembly) else set()
    return direct | {name for name in used if SPECIAL.match(name) and not PORTABLE.fullmatch(name)}


@pytest.mark.parametrize("name", RUNS)
def test_portable_code_is_right_and_plain(name):
    assert beyond_portable(RUNS[name], "gfx950-portable") == set()


def test_tuned_code_is_not_plain():
    assert beyond_portable(markov, "gfx950") >= {"lds", "ds_read_b64_tr_b16"}
