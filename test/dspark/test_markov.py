"""DSpark's Markov correction against float64."""

import math

import pytest
import torch

import trilith
from bench.cases.scalar_markov import scalar_markov
from test.backends import everywhere, on_kernels, over
from test.dspark.markov_cases import Markov, assert_corrected
from trilith.dspark import markov_logits

BF16, FP32 = {"dtype": torch.bfloat16}, {"dtype": torch.float32}

CASES = [
    Markov("tiny", "quick"),
    Markov("one-request", requests=1),
    Markov("many-requests", requests=131),
    Markov("checkpoint-order", rank=256, vocabulary=200, checkpoint_order=True),
    Markov("bf16-pruned", rank=64, input_vocabulary=300, index_dtype=torch.int32, **BF16),
    Markov("fp32", rank=24, vocabulary=70, **FP32),
    Markov("odd-sizes", rank=13, vocabulary=67),
    Markov("odd-sizes-checkpoint-order", "single", rank=13, vocabulary=67, checkpoint_order=True),
    Markov("no-head", "single", rank=0),
    Markov("benchmark", "full", 128, 256, 32000),
    Markov("benchmark-ragged", "full", 1000, 256, 32000),
    Markov("qwen", "full", 64, 256, 151936, **BF16),
    Markov("qwen-checkpoint-order", "full", 3, 256, 151936, checkpoint_order=True, **BF16),
    Markov("rank-512", "full", 9, 512, 16160, checkpoint_order=True),
    Markov("pruned", "full", 200, 256, 32000, input_vocabulary=151936),
    Markov("odd-vocabulary", "full", 17, 256, 50257),
    Markov("fp32-large", "full", 33, 256, 16160, checkpoint_order=True, **FP32),
]


@over(CASES)
def test_markov_logits(backend, case):
    arguments = backend.place(case.arguments())
    assert_corrected(backend.run(markov_logits, **arguments), **arguments)


@everywhere
def test_rounds_once(backend):
    arguments = Markov().arguments()
    arguments["base_logits"].fill_(-2048)
    arguments["token_embedding"].zero_()[:, :2] = 1
    arguments["projection_t"][0], arguments["projection_t"][1] = 2048, 0.5  # float16 cannot hold their sum.
    assert (backend.run(markov_logits, **arguments) == 0.5).all()


@everywhere
@pytest.mark.parametrize("wild", [[-1, 136, 2**31 - 1, -(2**31)], [2**32, 2**32 + 3, 2**63 - 1, -(2**63)]], ids=str)
def test_an_id_outside_the_embedding_gives_no_correction(backend, wild):
    arguments = Markov().arguments() | {"previous_token_ids": torch.tensor([*wild, 7])}
    arguments["token_embedding"][[0, 3, -1]] = math.nan  # the rows that clamping or wrapping would read
    found, base = backend.run(markov_logits, **arguments).cpu(), arguments["base_logits"]
    assert torch.equal(found[:4], base[:4])
    assert_corrected(found[4:], **arguments | {"base_logits": base[4:], "previous_token_ids": torch.tensor([7])})


@everywhere
def test_masked_columns_stay_masked(backend):
    arguments = backend.place(Markov().arguments())
    arguments["base_logits"][:, -6:] = -math.inf
    assert_corrected(backend.run(markov_logits, **arguments), **arguments)


def test_worked_example():
    embedding = torch.tensor([[1.0, 0], [0, 1], [1, 1], [-1, 0]])
    weight = torch.tensor([[0.0, 0], [2, 0], [0, 2], [1, 1]])
    base = torch.tensor([[1.0, 0, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]])
    found = markov_logits(base, torch.arange(3), embedding, weight.t())
    assert found.tolist() == [[1, 2, 0, 1], [1, 0, 2, 2], [0, 2, 2, 2]]


@on_kernels
@pytest.mark.parametrize("checkpoint_order", [False, True])
def test_the_scalar_baseline(backend, checkpoint_order):
    arguments = backend.place(Markov(checkpoint_order=checkpoint_order).arguments())
    assert_corrected(backend.run(lambda *x: scalar_markov(*x)(), *arguments.values()), **arguments)


@pytest.mark.slow
def test_the_t4_reads_the_projection_once_for_all_requests():
    requests, rank, vocabulary = 128, 256, 32000
    arguments = Markov(requests=requests, rank=rank, vocabulary=vocabulary).arguments()
    with trilith.emulate("sm_75") as run:
        assert_corrected(markov_logits(**arguments), **arguments)
    (launch,) = trilith.compile(markov_logits, *arguments.values(), target="sm_75").launches(*arguments.values())
    gathered_again = (launch.grid[0] - 1) * requests * rank * 2
    floor = (2 * requests + rank) * vocabulary * 2
    assert floor <= run.bytes_loaded + run.bytes_stored - gathered_again <= 1.1 * floor
    products = run.instructions["mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"]
    assert products == requests * rank * vocabulary // (16 * 8 * 8)
