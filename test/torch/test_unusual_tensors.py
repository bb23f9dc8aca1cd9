"""Tensors that are strided, misaligned, empty or huge, and indices that point anywhere."""

from dataclasses import replace

import pytest
import torch

from test.backends import (
    EMULATORS,
    GPUS,
    assert_close,
    everywhere,
    misaligned,
    on,
    on_kernels,
    permuted,
    rearranged,
    strided,
)
from test.dspark.markov_cases import Markov, assert_corrected
from test.nsa.cases import GATES, GIVEN, PACKED_DECODE, TINY, Case, assert_right, run_and_judge
from trilith import nsa
from trilith.dspark import markov_logits

layouts = pytest.mark.parametrize("layout", [strided, permuted, misaligned])
HALF = {"dtype": torch.float16, "device": "cuda"}


@on(EMULATORS[0], *GPUS)
@layouts
def test_nsa_in_any_layout(backend, layout):
    arguments = backend.place(replace(PACKED_DECODE, keys=(20, 3), queries=(2, 1)).arguments())
    expected = backend.run(nsa.parallel_nsa, **arguments)
    assert torch.equal(backend.run(nsa.parallel_nsa, **rearranged(layout, arguments)), expected)


@on_kernels
@layouts
def test_markov_logits_in_any_layout(backend, layout):
    arguments = backend.place(Markov().arguments())
    expected = backend.run(markov_logits, **arguments)
    assert torch.equal(backend.run(markov_logits, **rearranged(layout, arguments)), expected)


@everywhere
def test_broadcast_gates_and_shared_keys_and_values(backend):
    arguments = backend.place(Case(keys=20, queries=2).arguments())
    gate = arguments["g_cmp"][:, :1, :1].expand(1, 2, 16)
    run_and_judge(backend, arguments | dict.fromkeys(GATES, gate) | {"v": arguments["k"]})


@on(*EMULATORS, *GPUS, quick=True)
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"keys": 0}, {"queries": 0}, {"keys": (0, 0)}], ids=str)
def test_empty_nsa(backend, sizes):
    arguments = replace(TINY, **sizes).arguments()
    q, k, v = (arguments[name] for name in "qkv")
    output, indices = backend.run(nsa.parallel_nsa, **arguments, return_block_indices=True)
    assert (output.shape, output.dtype, output.device.type) == (q.shape, q.dtype, backend.device)
    assert (indices.shape, indices.dtype) == ((*q.shape[:2], 1, 4), torch.int32)
    assert nsa.parallel_nsa(**arguments).shape == q.shape
    output, lse = backend.run(nsa.window_attention, q, k, v, cu_seqlens=arguments["cu_seqlens"])
    assert (output.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)


@on(*EMULATORS, *GPUS, quick=True)
@pytest.mark.parametrize("shape", [(0, 136), (5, 0)], ids=str)
def test_empty_markov_logits(backend, shape):
    arguments = Markov(requests=shape[0], vocabulary=shape[1], input_vocabulary=9).arguments()
    assert backend.run(markov_logits, **arguments).shape == markov_logits(**arguments).shape == shape


@everywhere
def test_compressed_attention_before_the_first_whole_block(backend):
    arguments = Case(keys=3).arguments()
    nothing = arguments["k"][:, :0]
    output, lse = backend.run(nsa.compressed_attention, arguments["q"], nothing, nothing, 3, 16)
    assert not output.any()
    assert lse.isneginf().all()


# The emulator reports any access out of bounds, and so makes these tests strict.


@everywhere
@pytest.mark.parametrize(
    "lists",
    [
        torch.tensor([2**31 - 1, -(2**31), 2**28, 1], dtype=torch.int32),
        torch.tensor([2**32, 2**63 - 1, -(2**63), 1], dtype=torch.int64),
    ],
    ids=["int32", "int64"],
)
def test_wild_block_indices_are_skipped(backend, lists):
    run_and_judge(backend, GIVEN.arguments() | {"block_indices": lists.expand(1, 9, 1, 4)})


@on(EMULATORS[0], *GPUS)
def test_wild_block_counts_are_cut(backend):
    arguments = Case(keys=100, queries=4, counts=True, index_dtype=torch.int64).arguments()
    run_and_judge(backend, arguments | {"block_counts": torch.tensor([-5, 2**32, 2**63 - 1, 99]).view(1, 4, 1)})


@on_kernels
@pytest.mark.parametrize(
    ("queries", "keys"),
    [([0, 3, 2**31 - 1], [0, 20, 2**31 - 1]), ([0, 3, 6], [0, 20, -(2**31)]), ([0, 3, 6], [0, 20, 21])],
    ids=["past-the-end", "negative", "more-queries-than-keys"],
)
def test_wild_boundaries_stay_in_bounds(backend, queries, keys):
    """The second sequence's rows mean nothing, but those of the first must be right."""
    arguments = backend.place(replace(PACKED_DECODE, keys=(20, 20), queries=(3, 3)).arguments())
    wild = tuple(torch.tensor(bounds, dtype=torch.int32) for bounds in (queries, keys))
    found = backend.run(nsa.parallel_nsa, **arguments | {"cu_seqlens": wild})
    assert_close(found[:, :3], backend.run(nsa.parallel_nsa, **arguments)[:, :3])


@pytest.mark.gpu
@pytest.mark.gpu_memory(40)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 131200, 131200), (65, 1, 32768)], ids=["queries", "keys"])
def test_nsa_past_two_to_the_31_elements(batch, queries, keys):
    q, k = torch.randn(batch, queries, 128, 128, **HALF), torch.randn(batch, keys, 8, 128, **HALF)
    assert max(q.numel(), k.numel()) > 2**31
    gates = {name: torch.rand(batch, queries, 128, **HALF) for name in GATES}
    rest = {"block_counts": 16, "block_size": 64, "window_size": 512, "scale": None, "cu_seqlens": None}
    last = (slice(-1, None), slice(-4, None))
    tail = {"q": q[last], "k": k[-1:], "v": k[-1:]} | {name: gate[last] for name, gate in gates.items()}
    for backend in GPUS:
        with backend.selected():
            output, indices = nsa.parallel_nsa(q, k, k, **gates, **rest, return_block_indices=True)
        output, indices = output[last].clone(), indices[last].clone()
        assert_right(tail | rest, output, indices)


@pytest.mark.gpu
@pytest.mark.gpu_memory(40)
def test_markov_logits_past_two_to_the_31_elements():
    base, embedding = torch.randn(15408, 151936, **HALF), torch.randn(2**23 + 8, 256, **HALF)
    ids = len(embedding) - 1 - torch.arange(len(base), device="cuda").flip(0)
    projection = torch.randn(256, 151936, **HALF) / 16
    for backend in GPUS:
        with backend.selected():
            found = markov_logits(base, ids, embedding, projection)[-16:].clone()
        assert_corrected(found, base[-16:], ids[-16:], embedding, projection)


@on(*GPUS)
def test_a_batch_beyond_the_65535_of_a_second_grid_axis(backend):
    run_and_judge(backend, Case(batch=66000, keys=17, queries=1).arguments())
