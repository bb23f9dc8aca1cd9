"""ptxas must neither spill a register of the tuned Hopper kernels nor make their wgmma instructions wait in turn."""

import pytest
import torch

import trilith
from trilith._frontend import nsa_recipes
from trilith._frontend.builder import compile_call
from trilith._frontend.nsa_training import TRAINING_BACKWARD, TRAINING_FORWARD
from trilith.dspark import markov_logits
from trilith.lowering.nvidia.ptxas import find_ptxas, run_ptxas
from trilith.nsa import PagedCache, append_to_pages, paged_nsa, parallel_nsa

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas")]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def nsa(q, k, v, g_cmp, g_slc, g_swa):
    return parallel_nsa(q, k, v, g_cmp, g_slc, g_swa, block_counts=16, block_size=64, window_size=512)


def nsa_inputs(tokens=65536):
    return [empty(1, tokens, heads, 128) for heads in (64, 4, 4)] + [empty(1, tokens, 64) for _ in range(3)]


def markov_inputs(requests, rank, vocabulary, dtype):
    shapes = (requests, vocabulary), (vocabulary, rank), (rank, vocabulary)
    base, embedding, projection = (empty(*shape, dtype=dtype) for shape in shapes)
    return [base, empty(requests, dtype=torch.int64), embedding, projection]


# A function of trilith ops, and its inputs.
PROGRAMS = {
    "nsa forward": (nsa, nsa_inputs()),
    "markov_logits 32000": (markov_logits, markov_inputs(128, 256, 32000, torch.float16)),
    "markov_logits 151936": (markov_logits, markov_inputs(64, 256, 151936, torch.bfloat16)),
}


def assert_no_faults(kernels, uses_wgmma=True):
    assert any("wgmma.mma_async" in kernel.assembly for kernel in kernels) == uses_wgmma
    faults = []
    for kernel in kernels:
        report = run_ptxas(kernel.assembly, "sm_90a")
        faults += [f"{kernel.name}: {line}" for line in report.serialised]
        if report.spill_bytes or report.stack_bytes:
            faults.append(f"{kernel.name}: {report.spill_bytes} bytes spilled, and a stack of {report.stack_bytes}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_spills_and_no_serialised_wgmma(name):
    function, inputs = PROGRAMS[name]
    assert_no_faults(trilith.compile(function, *inputs, target="sm_90a").kernels)


@pytest.mark.parametrize("operator", [TRAINING_FORWARD, TRAINING_BACKWARD], ids=["forward", "backward"])
def test_nsa_training(operator):
    """Only autograd calls these two, so `trilith.compile` cannot reach them."""
    given = dict(zip(("q", "k", "v", "g_cmp", "g_slc", "g_swa"), nsa_inputs(), strict=True))
    given |= {"slots": 16, "block_size": 64, "window_size": 512, "straight_through": False}
    kept = TRAINING_FORWARD.allocate(dict.fromkeys(TRAINING_FORWARD.parameters) | given)
    given |= dict(zip(nsa_recipes.TRAINING_FORWARD.results(given), kept, strict=True), d_output=given["q"])
    assert_no_faults(compile_call(operator, {name: given.get(name) for name in operator.parameters}, "sm_90a").kernels)


def test_nsa_decoding():
    def step(q, k, v, gate, *cache):
        append_to_pages(k, v, *cache)
        return paged_nsa(q, *cache, gate, gate, gate, window_size=512)

    cache = PagedCache(1, 65536, 4, 128, dtype=torch.bfloat16, device="meta")
    program = trilith.compile(step, *nsa_inputs(1)[:4], *cache.tensors, target="sm_90a")
    assert_no_faults(program.kernels, uses_wgmma=False)
