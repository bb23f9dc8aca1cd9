"""The ops under load: from several threads and streams, for a long time, and with too little memory."""

import gc
import itertools
import random
import resource
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from test.runtime.stress_rigs import RealGpu, StandIn
from trilith import dspark, kda, nsa
from trilith._runtime import program
from trilith._torch import calls

KDA = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "lower_bound": -5.0, "output_final_state": True}
VOCABULARY = 4096

# Each of these makes inputs of one size, and gives a function that calls an op on them. One program serves all sizes.


def nsa_prefill(normal, batch, length):
    q, k, v = normal(batch, length, 16, 128), *normal(2, batch, length, 1, 128)
    gates = [normal(batch, length, 16).sigmoid() for _ in range(3)]
    return lambda: nsa.parallel_nsa(q, k, v, *gates, window_size=512, return_block_indices=True)


def nsa_training(normal, batch, length):
    tokens = normal(batch, length, 16, 128), *normal(2, batch, length, 1, 128)
    gates = [normal(batch, length, 16).sigmoid() for _ in range(3)]

    def call():
        leaves = [each.detach().requires_grad_() for each in (*tokens, *gates)]
        return torch.autograd.grad(nsa.parallel_nsa(*leaves, window_size=512), leaves, tokens[0])

    return call


def nsa_decoding(normal, batch, length):
    pages, table = normal(2, 32, 64, 1, 128), normal(batch, length // 64 + 1, 32).argmax(2)
    cache = *pages, *pages.mean(2, keepdim=True), table, torch.full_like(table[:, 0], length)
    q, gates = normal(batch, 1, 16, 128), [normal(batch, 1, 16).sigmoid() for _ in range(3)]
    return lambda: nsa.paged_nsa(q, *cache, *gates, window_size=512, return_block_indices=True)


def kda_training(normal, batch, length):
    tokens = *normal(4, batch, length, 2, 128), normal(batch, length, 2).sigmoid()

    def call():
        leaves = [each.detach().requires_grad_() for each in tokens]
        output, state = kda.chunk_kda(*leaves, **KDA, split_sequences=False)
        return output.detach(), state.detach(), *torch.autograd.grad(output, leaves, tokens[2])

    return call


def kda_decoding(normal, batch, length):
    tokens = *normal(4, length, batch, 2, 32), normal(length, batch, 2).sigmoid()
    return lambda: kda.fused_recurrent_kda(*tokens, **KDA)


def _markov_inputs(normal, requests):
    table = normal(VOCABULARY, 64) / 8
    return normal(requests, 8).argmax(1), table, table.t()


def markov_correction(normal, batch, length):
    inputs = normal(batch * length // 8 + 1, VOCABULARY), *_markov_inputs(normal, batch * length // 8 + 1)
    return lambda: [dspark.markov_logits(*inputs)]


def sampled_draft(normal, batch, length):
    inputs = normal(length // 8 + batch, 3, VOCABULARY), *_markov_inputs(normal, length // 8 + batch)
    return lambda: dspark.draft(*inputs, temperature=0.8, seed=length, return_logits=True)[:2]


QUICK_TO_COMPILE = (kda_decoding, markov_correction)
ALL = (nsa_prefill, nsa_training, nsa_decoding, kda_training, sampled_draft, *QUICK_TO_COMPILE)


@pytest.fixture(params=[pytest.param("stand-in", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)])
def rig(request, monkeypatch):
    forget_earlier_calls()
    yield RealGpu() if request.param == "gpu" else StandIn(request.getfixturevalue("machine"), monkeypatch)
    forget_earlier_calls()


@pytest.fixture
def backward_in_this_thread():
    """Autograd's own thread lets go of the gradients some time after it has handed them over."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def forget_earlier_calls():
    """A program that has run keeps its driver and its allocator."""
    for remembered in (calls._guards, calls._latest, program._programs):
        remembered.clear()


def jobs(rig, sizes):
    generator = torch.Generator(rig.device).manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float16, device=rig.device)

    return [work(normal, *size) for size in sizes for work in (ALL if rig.device == "cuda" else QUICK_TO_COMPILE)]


def test_threads_on_their_own_streams_get_what_one_thread_gets(rig):
    """The threads make the first calls too, and so load each program at the same moment."""
    work, start = jobs(rig, [(1, 1500), (3, 65), (2, 1), (2, 700)]), threading.Barrier(4)

    def run(seed):
        order = [*range(len(work)), *random.Random(seed).choices(range(len(work)), k=100)]
        with rig.new_stream():
            start.wait()
            return [(number, rig.outcome(work[number])) for number in order]

    for each in work:  # Compiling four times over would only take longer.
        each()
    forget_earlier_calls()
    with ThreadPoolExecutor(start.parties) as pool:
        found = list(itertools.chain.from_iterable(pool.map(run, range(start.parties))))
    expected = [rig.outcome(each) for each in work]
    assert [number for number, outcome in found if not rig.same(outcome, expected[number])] == []


def host_memory():
    """The bytes that are resident, and the number of Python's objects."""
    calls._guards.clear()
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(), sys.getallocatedblocks()


def test_a_call_that_compiles_holds_on_to_no_tensor(rig, monkeypatch, tmp_path):
    """A reference cycle through the call's frames would keep them until the collector runs."""
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    call = jobs(rig, [(1, 2)])[-2]
    gc.collect()
    gc.disable()
    try:
        results = [weakref.ref(each) for each in call()]
        assert [each() for each in results] == [None] * len(results)
    finally:
        gc.enable()
    assert any(tmp_path.iterdir())


@pytest.mark.usefixtures("backward_in_this_thread")
def test_ten_thousand_calls_of_mixed_shapes_leave_no_memory_behind(rig, monkeypatch):
    """Few signatures are remembered, so a shape comes back as new, as each length does in decoding."""
    monkeypatch.setattr(calls, "_MOST_SIGNATURES", 16)
    work = jobs(rig, [(1 + number % 3, 1 + 13 * number) for number in range(20)])
    one_round = [work[number * len(work) // 1000] for number in range(1000)]

    def memory_after(rounds):
        for _ in range(rounds):
            for call in one_round:
                call()
            rig.memory()
        return host_memory(), rig.memory()

    torch.cuda.empty_cache()  # What earlier tests left reserved would hide a leak, or be given up in between.
    (resident, objects), on_gpu = memory_after(3)
    (resident_later, objects_later), on_gpu_later = memory_after(10)
    assert 10 * len(one_round) == 10_000 and on_gpu_later == on_gpu
    assert resident_later - resident < 4 * 2**20 and objects_later - objects < 500


@pytest.mark.usefixtures("backward_in_this_thread")
def test_running_out_of_memory_harms_no_later_call(rig):
    """The caps stop a call at its first allocation, and part of the way through the others."""
    for call in jobs(rig, [(4, 4096)]):
        expected, needed = rig.outcome(call), rig.peak(call)
        gc.collect()
        before = rig.memory()[0]
        for share in (0, 1 / 3, 2 / 3):
            with rig.room_for(share * needed), pytest.raises(torch.OutOfMemoryError):
                call()
        gc.collect()
        assert rig.memory()[0] == before
        assert rig.same(rig.outcome(call), expected)
