"""NSA and each of its primitives against the float64 reference."""

from dataclasses import replace

import pytest
import torch

from test.backends import EMULATORS, assert_close, in_float64, on, over
from test.nsa.cases import (
    GATES,
    GENERAL,
    PRIMITIVE,
    WHOLE,
    Case,
    assert_best_blocks,
    common,
    list_counts,
    pooled,
    run_and_judge,
)
from trilith import nsa
from trilith.dialect.targets import TARGETS
from trilith.nsa._reference import forward as reference


@over(WHOLE)
def test_parallel_nsa(backend, case):
    run_and_judge(backend, case.arguments())


@over(GENERAL)
def test_general_nsa(backend, case):
    run_and_judge(backend, case.arguments())


@on(*EMULATORS, quick=True)
def test_runs_on_the_matrix_instructions_of_its_target(backend):
    with backend.selected() as run:
        nsa.parallel_nsa(**Case(keys=20, queries=1).arguments())
    assert any(TARGETS[backend.target].warp_mma.split("_")[-1] in mnemonic for mnemonic in run.instructions)


def options(arguments):
    return {"scale": arguments["scale"], "cu_seqlens": arguments["cu_seqlens"]}


def assert_branch(found, expected, dtype):
    assert [result.dtype for result in found] == [dtype, torch.float32]
    for result, exact in zip(found, expected, strict=True):
        assert_close(result, exact, dtype)


@over(PRIMITIVE)
def test_compress(backend, case):
    arguments = backend.place(case.arguments())
    found = backend.run(nsa.compress, arguments["v"], case.block_size, cu_seqlens=common(arguments)["cu_seqlens_k"])
    assert found.dtype == case.dtype
    assert_close(found, pooled(in_float64(arguments), "v"))


@over(PRIMITIVE)
def test_compressed_attention(backend, case):
    arguments = backend.place(case.arguments())
    inputs = (arguments["q"], pooled(arguments, "k"), pooled(arguments, "v"), arguments["k"].shape[1], case.block_size)
    found = backend.run(nsa.compressed_attention, *inputs, **options(arguments))
    assert_branch(found, reference.compressed_attention(*in_float64(inputs), **common(arguments)), case.dtype)


@over(PRIMITIVE)
def test_select_blocks(backend, case):
    arguments = backend.place(case.arguments())
    q, keys, length = arguments["q"], pooled(arguments, "k"), arguments["k"].shape[1]
    _, lse = reference.compressed_attention(*in_float64((q, keys, keys)), length, case.block_size, **common(arguments))
    inputs = (q, keys, lse.float(), length, arguments["block_counts"], case.block_size)
    found = backend.run(nsa.select_blocks, *inputs, max_block_count=case.slots, **options(arguments))
    assert_best_blocks(found, arguments)


@over(PRIMITIVE)
def test_selected_attention(backend, case):
    arguments = backend.place(replace(case, given_lists=True).arguments())
    inputs, counts = [arguments[name] for name in ("q", "k", "v", "block_indices")], list_counts(arguments)
    found = backend.run(nsa.selected_attention, *inputs, counts, case.block_size, **options(arguments))
    exact = reference.selected_attention(*in_float64(inputs), case.block_size, None, counts, **common(arguments))
    assert_branch(found, exact, case.dtype)


@over(PRIMITIVE)
def test_window_attention(backend, case):
    arguments = backend.place(case.arguments())
    inputs = (arguments["q"], arguments["k"], arguments["v"], case.window)
    found = backend.run(nsa.window_attention, *inputs, **options(arguments))
    assert_branch(found, reference.window_attention(*in_float64(inputs), **common(arguments)), case.dtype)


@over(PRIMITIVE)
@pytest.mark.parametrize("count", [1, 3])
def test_gated_combine(backend, case, count):
    arguments = backend.place(case.arguments())
    branches = [arguments["q"].roll(shift, -1) for shift in range(count)]
    gates = [arguments[name] for name in GATES[:count]]
    found = backend.run(nsa.gated_combine, branches, gates)
    assert found.dtype == case.dtype
    assert_close(found, reference.gated_combine(*in_float64((branches, gates))))
