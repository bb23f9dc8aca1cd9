"""trilith installs beside SGLang, and compiles with the older llvmlite that SGLang's numba needs."""

import re
from importlib.metadata import requires, version

import numba
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from test.lowering import headline
from test.lowering.arithmetic_kernels import arithmetic_kernel, samples
from test.lowering.simt_writing import compile_simt
from test.lowering.test_instructions import _cases, _source, grid
from trilith.dialect.targets import TARGETS

pytestmark = pytest.mark.short


def needs(package, extra=""):
    every = map(Requirement, requires(package))
    wanted = (each for each in every if not each.marker or each.marker.evaluate({"extra": extra}))
    return {canonicalize_name(each.name): each.specifier for each in wanted}


def test_trilith_takes_the_releases_that_sglang_pins():
    ours, theirs = needs("trilith", "examples"), needs("sglang")
    pins = {name: each.version for name, wanted in theirs.items() for each in wanted if each.operator == "=="}
    assert version("numba") == pins["numba"]
    for name, wanted in needs("numba").items():
        assert version(name) in wanted
        pins[name] = version(name)
    assert {"llvmlite", "numpy", "torch", "transformers"} <= pins.keys() & ours.keys()
    assert [name for name in pins.keys() & ours.keys() if pins[name] not in ours[name]] == []


def test_numba_runs_before_and_after_a_compile():
    assert numba.njit(lambda count: sum(range(count)))(5) == 10
    [kernel] = headline.programs("kda_decoding", "sm_90a")[0].kernels
    assert numba.njit(lambda x: x * x)(1.5) == 2.25
    assert re.search(r"\.maxntid \d+.*\n\.minnctapersm \d", kernel.assembly)
    assert set(re.findall(r"\b(?:add|sub|mul)\S*f32", kernel.assembly)) == {"add.f32", "sub.f32", "mul.f32"}


def test_every_op_becomes_its_instruction():
    for target, body, patterns in (case.values for case in _cases() if case.values[0] == "sm_90a"):
        [kernel] = compile_simt(_source(target, body))
        assert [pattern for pattern in patterns if not re.search(pattern, kernel.assembly)] == [], kernel.assembly
        assert ".local" not in kernel.assembly  # TMA cannot read a tensor map from a copy on the stack.
    [kernel] = compile_simt(arithmetic_kernel("sm_90a", list(samples(TARGETS["sm_90a"].half_types))))
    assert "ex2.approx.ftz.f32" in kernel.assembly


def test_gfx950_names_the_llvmlite_that_it_needs():
    with pytest.raises(RuntimeError, match=r"found llvmlite 0\.47, but gfx950 code needs .* llvmlite>=0\.48"):
        compile_simt(_source("gfx950", grid))
