"""The gradients of NSA and of each of its primitives, against autograd on the float64 reference."""

from dataclasses import replace

import pytest
import torch

from test.backends import GPUS, bits, in_float64, on, over, references_everywhere
from test.nsa.cases import (
    GATES,
    PRIMITIVE,
    TRAINING,
    TUNED,
    assert_gradients,
    common,
    entries,
    gradients,
    list_counts,
    pooled,
    train,
    train_and_judge,
    trainable,
    upstream,
)
from trilith import nsa

# The whole op runs the same kernels on every target. What is new here is the lse's gradient, and no gate.
CASES = [replace(case, tier="single") if case.tier == "small" else case for case in PRIMITIVE]


@over(TRAINING)
def test_whole_op(backend, case):
    train_and_judge(backend, case.arguments())


def judge(backend, function, arguments):
    """`function` takes the arguments and gives a tuple of results."""
    arguments = backend.place(arguments)
    given, exact = trainable(arguments), trainable(in_float64(arguments))
    results = backend.run(function, given)
    d_results = [upstream(result) for result in results]
    found = gradients(given, results, d_results)
    with references_everywhere():
        expected = gradients(exact, function(exact), in_float64(d_results))
    assert_gradients(found, expected, arguments["q"].dtype)


def options(arguments):
    return {"scale": arguments["scale"], "cu_seqlens": arguments["cu_seqlens"]}


@over(CASES)
def test_compress(backend, case):
    def compress(given):
        return (nsa.compress(given["v"], case.block_size, cu_seqlens=common(given)["cu_seqlens_k"]),)

    judge(backend, compress, case.arguments())


@over(CASES)
def test_compressed_attention(backend, case):
    def attend(given):
        inputs = (given["q"], given["k_cmp"], given["v_cmp"], given["k"].shape[1], case.block_size)
        return nsa.compressed_attention(*inputs, **options(given), **entries(given))

    arguments = case.arguments()
    judge(backend, attend, arguments | {f"{name}_cmp": pooled(arguments, name) for name in "kv"})


@over(CASES)
def test_selected_attention(backend, case):
    def attend(given):
        inputs = [given[name] for name in ("q", "k", "v", "block_indices")]
        return nsa.selected_attention(*inputs, list_counts(given), case.block_size, **options(given))

    judge(backend, attend, replace(case, given_lists=True).arguments())


@over(CASES)
def test_window_attention(backend, case):
    def attend(given):
        return nsa.window_attention(given["q"], given["k"], given["v"], case.window, **options(given))

    judge(backend, attend, case.arguments())


@over(CASES[:1])
def test_an_lse_that_is_used_alone(backend, case):
    def lse(given):
        return nsa.window_attention(given["q"], given["k"], given["v"].detach(), case.window)[1:]

    judge(backend, lse, case.arguments())


@over(CASES)
def test_gated_combine(backend, case):
    def combine(given):
        return (nsa.gated_combine([given["q"], given["k"]], [given[name] for name in GATES[:2]]),)

    arguments = case.arguments()
    judge(backend, combine, arguments | {"k": arguments["q"].roll(1, -1)})


@pytest.fixture
def deterministic():
    """This mode also fills new tensors with NaN, and so shows an element that no kernel writes."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@on(*GPUS)
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("contended", [False, True], ids=["chosen", "contended"])
def test_gradients_repeat_bit_for_bit(backend, contended):
    arguments = backend.place(replace(TUNED, keys=8192, heads=(32, 2), given_lists=contended).arguments())
    if contended:  # Every query reads the same blocks.
        arguments["block_indices"][:] = torch.arange(TUNED.slots)
    (*_, first), *repeats = (train(backend, arguments) for _ in range(4))
    assert all(gradient.isfinite().all() for gradient in first.values())
    for *_, again in repeats:
        assert [name for name in first if not torch.equal(bits(first[name]), bits(again[name]))] == []
