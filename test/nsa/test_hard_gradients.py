"""Inputs on which other implementations' backward passes have gone wrong, and tensors that are unusual."""

import math
from dataclasses import replace

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, in_float64, misaligned, on, permuted, rearranged
from test.nsa.cases import (
    GATES,
    GIVEN,
    OVERLAPPING,
    PACKED_DECODE,
    TINY,
    Case,
    assert_gradients,
    assert_right,
    exact_output,
    gradients,
    train,
    train_and_judge,
    trainable,
    upstream,
)
from trilith import nsa

somewhere = on(REFERENCE, EMULATORS[0], *GPUS)
on_kernels = on(EMULATORS[0], *GPUS)
SHORT_PACKED = replace(PACKED_DECODE, keys=(20, 20), queries=(3, 3))


def part(found, queries, keys):
    return {name: gradient[:, keys if name in ("k", "v") else queries] for name, gradient in found.items()}


@somewhere
def test_delta_is_subtracted_once_however_wide_the_values(backend):
    arguments = Case(keys=32, queries=2, widths=(32, 256)).arguments()
    arguments["g_slc"].zero_()  # The compressed branch's small gradients would hide behind the others.
    arguments["g_swa"].zero_()
    *_, found = train_and_judge(backend, arguments)
    assert found["k"].any()


@somewhere
def test_rows_before_the_first_block_give_the_compressed_branch_no_gradient(backend):
    arguments = Case(keys=15, queries=3).arguments()
    arguments["g_slc"].zero_()
    arguments["g_swa"].zero_()
    *_, found = train_and_judge(backend, arguments)
    assert not any(found[name].any() for name in ("q", "k", "v", "g_cmp"))


@somewhere
def test_a_list_with_no_block_gives_no_gradient(backend):
    arguments = GIVEN.arguments()
    arguments["block_indices"].fill_(-1)
    *_, found = train(backend, arguments)
    assert not any(gradient.any() for gradient in found.values())


@somewhere
def test_padding_and_wild_entries_give_no_gradient(backend):
    lists = torch.tensor([-1, 2**31 - 1, 1, -(2**31)], dtype=torch.int32).expand(1, 9, 1, 4)
    *_, found = train_and_judge(backend, GIVEN.arguments() | {"block_indices": lists})
    assert found["v"][0].flatten(1).any(1).nonzero().flatten().tolist() == list(range(16, 32))


@somewhere
def test_an_integer_count_cuts_the_lists_for_every_gradient(backend):
    arguments = GIVEN.arguments() | {"block_counts": 3}
    arguments["block_indices"][:] = torch.tensor([2, 0, 3, 1])
    output, indices, found = train(backend, arguments)
    exact = trainable(in_float64(backend.place(arguments)))
    expected = gradients(exact, exact_output(exact, indices[..., :3]), upstream(output).double())
    assert_gradients(found, expected, GIVEN.dtype)
    assert not found["k"][:, 16:32].any()


@somewhere
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_far_from_zero(backend, sign):
    """The probability of a masked key is exp(z - lse), which overflows here unless it is dropped by a select."""
    arguments = Case(keys=40, queries=3).arguments()
    arguments["q"][..., 0], arguments["k"][..., 0] = 128 * sign, 4
    train_and_judge(backend, arguments)


@somewhere
@pytest.mark.parametrize("poisoned", [0, 1])
def test_nan_stays_in_its_own_packed_sequence(backend, poisoned):
    arguments = SHORT_PACKED.arguments()
    d_output = upstream(arguments["q"])
    *_, clean = train(backend, arguments, d_output)
    queries, keys = [slice(3), slice(3, None)], [slice(20), slice(20, None)]
    for tensor in (d_output, *(arguments[name] for name in ("q", *GATES))):
        tensor[:, queries[poisoned]] = math.nan
    for name in "kv":
        arguments[name][:, keys[poisoned]] = math.nan
    *_, found = train(backend, arguments, d_output)
    other = (queries[1 - poisoned], keys[1 - poisoned])
    assert_gradients(part(found, *other), part(clean, *other), SHORT_PACKED.dtype)


@somewhere
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"keys": 0}, {"queries": 0}, {"keys": (0, 0)}], ids=str)
def test_empty_inputs_have_zero_gradients(backend, sizes):
    arguments = replace(TINY, **sizes).arguments()
    *_, found = train(backend, arguments)
    assert [found[name].shape for name in "qkv"] == [arguments[name].shape for name in "qkv"]
    assert not any(gradient.any() for gradient in found.values())


@on_kernels
@pytest.mark.parametrize("layout", [permuted, misaligned])
def test_any_layout(backend, layout):
    arguments = backend.place(Case(keys=20, queries=2).arguments())
    d_output = upstream(arguments["q"])
    *_, expected = train(backend, arguments, d_output)
    *_, found = train(backend, *rearranged(layout, (arguments, d_output)))
    assert all(torch.equal(found[name], expected[name]) for name in expected)


# The emulator reports any access out of bounds, and so makes these tests strict.


@on_kernels
@pytest.mark.parametrize(
    ("queries", "keys"),
    [([0, 3, 2**31 - 1], [0, 20, 2**31 - 1]), ([0, 3, 6], [0, 20, -(2**31)]), ([0, 3, 6], [0, 20, 21])],
    ids=["past-the-end", "negative", "more-queries-than-keys"],
)
def test_wild_boundaries_stay_in_bounds(backend, queries, keys):
    """The second sequence's gradients mean nothing, but those of the first must be right."""
    arguments = SHORT_PACKED.arguments()
    wild = tuple(torch.tensor(bounds, dtype=torch.int32) for bounds in (queries, keys))
    found, clean = (
        part(train(backend, each)[2], slice(3), slice(20)) for each in (arguments | {"cu_seqlens": wild}, arguments)
    )
    if keys[2] < keys[1]:  # The rows after the last boundary then include the first sequence's keys.
        found, clean = ({name: each[name] for name in ("q", *GATES)} for each in (found, clean))
    assert_gradients(found, clean, SHORT_PACKED.dtype)


@on(EMULATORS[0], GPUS[0])
@pytest.mark.parametrize("second", [2**31 - 1, -(2**31)])
def test_wild_entry_boundaries_stay_in_bounds(backend, second):
    arguments = replace(OVERLAPPING, keys=(20, 20), queries=(3, 3), entry_boundaries=True).arguments()
    wild = arguments | {"cu_entries": torch.tensor([0, 4, second], dtype=torch.int32)}
    found, clean = ({"q": train(backend, each)[2]["q"][:, :3]} for each in (wild, arguments))
    assert_gradients(found, clean, OVERLAPPING.dtype)
    train(backend, arguments | {"cu_entries": torch.tensor([0, second, 8], dtype=torch.int32)})


@pytest.mark.gpu
@pytest.mark.gpu_memory(56)
def test_past_two_to_the_31_elements():
    """Only the last rows get a gradient, so the reference of those alone gives that of every key."""
    tokens, last, half = 131200, slice(-4, None), {"dtype": torch.float16, "device": "cuda"}
    shapes = {"q": (128, 128), "k": (8, 128), "v": (8, 128)} | dict.fromkeys(GATES, (128,))
    rest = {"block_counts": 16, "block_size": 64, "window_size": 512, "scale": None, "cu_seqlens": None}
    arguments = trainable({name: torch.randn(1, tokens, *shape, **half) for name, shape in shapes.items()} | rest)
    assert arguments["q"].numel() > 2**31
    output, indices = nsa.parallel_nsa(**arguments, return_block_indices=True)
    d_output = torch.zeros_like(output)
    d_output[:, last].normal_()
    found = part(gradients(arguments, output, d_output), last, slice(None))
    found = {name: gradient.clone() for name, gradient in found.items()}
    arguments |= {name: arguments[name].detach()[:, last].clone() for name in ("q", *GATES)}
    output, indices, d_output = (each.detach()[:, last].clone() for each in (output, indices, d_output))
    torch.cuda.empty_cache()  # Only the last rows are left, which makes room for the reference.
    with torch.no_grad():
        assert_right(arguments, output, indices)
    exact = trainable(in_float64(arguments))
    assert_gradients(found, gradients(exact, exact_output(exact, indices), d_output.double()), torch.float16)
