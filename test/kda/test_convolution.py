"""The short causal convolution and its update. The float64 reference judges the kernels, and torch's conv1d that."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, bits, in_float64, on, over
from test.kda.convolution_cases import Convolution, check, with_gradients
from trilith.kda import causal_conv1d, causal_conv1d_update

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

RAGGED = (2, 2, 3, 5, 22, 22, 23, 60, 60)  # with empty sequences, short ones, and tokens outside at both ends
OPTIONS = {"bias": True, "residual": True, "final": True}
EVERYTHING = Convolution("everything", F16, tokens=70, bounds=RAGGED, state=4, parameters=F32, **OPTIONS)
ODD = Convolution("odd", F32, taps=3, channels=5, state=2, activation=None, **OPTIONS)
WIDE = Convolution("wide", BF16, channels=4096, batch=3, tokens=1001, parameters=F32, bias=True, tier="full")
CASES = [
    Convolution("layer", BF16, channels=520, tokens=19),
    EVERYTHING,
    ODD,
    Convolution("long-state", BF16, taps=2, tokens=3, state=7, final=True),
    Convolution("one-tap", F16, taps=1, channels=1, state=0, final=True, bias=True),
    Convolution("longest-state", F16, taps=2, channels=3, tokens=2, state=64, final=True),
    Convolution("most-taps", BF16, taps=16, channels=300, tokens=700, state=64, tier="full", **OPTIONS),
    WIDE,
    replace(EVERYTHING, name="wide-packed", channels=1100, tokens=3000, bounds=(*RAGGED, 1999, 2990), tier="full"),
]


def test_the_reference_is_torchs_convolution_of_each_sequence():
    x = in_float64(replace(EVERYTHING, state=6).inputs())
    y, final = causal_conv1d(**x, activation="swish", output_final_state=True)
    for state, last, (start, stop) in zip(x["initial_state"], final, pairwise(RAGGED), strict=True):
        inputs = torch.cat([state, x["x"][0, start:stop].T], 1)
        sums = functional.conv1d(inputs, x["weight"][:, None], x["bias"], groups=len(state))[:, 3:].T
        torch.testing.assert_close(y[0, start:stop], functional.silu(sums) + x["residual"][0, start:stop])
        assert torch.equal(last, inputs[:, -6:])
    assert not y[0, : RAGGED[0]].any()
    assert not y[0, RAGGED[-1] :].any()


@over(CASES)
def test_results_and_gradients(backend, case):
    check(backend, case)


@on(REFERENCE, EMULATORS[1], *GPUS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_packed_sequences_never_leak(backend, poison):
    clean, poisoned = EVERYTHING.inputs(), EVERYTHING.inputs()
    is_kept = torch.zeros(EVERYTHING.tokens, dtype=torch.bool)
    is_kept[2:3] = is_kept[5:22] = True  # sequences 1 and 3, while 0 and 4 are empty
    poisoned["x"][0, ~is_kept] = poisoned["residual"][0, ~is_kept] = poisoned["initial_state"][[2, 5, 6]] = poison
    found, expected = (backend.run(with_gradients, EVERYTHING, **each) for each in (poisoned, clean))
    is_kept[: RAGGED[0]] = is_kept[RAGGED[-1] :] = True
    for name in ("y", "dx", "dresidual"):
        assert torch.equal(found[name][0, is_kept], expected[name][0, is_kept]), name
    for name in ("state", "dinitial_state"):
        assert torch.equal(found[name][[0, 1, 3, 4, 7]], expected[name][[0, 1, 3, 4, 7]]), name


@on(REFERENCE, EMULATORS[1], *GPUS)
def test_what_no_sequence_reads_reaches_no_gradient(backend):
    clean, poisoned = EVERYTHING.inputs(), EVERYTHING.inputs()
    poisoned["x"][0, : RAGGED[0]] = poisoned["x"][0, RAGGED[-1] :] = poisoned["initial_state"][[0, 4, 7]] = torch.nan
    found, expected = (backend.run(with_gradients, EVERYTHING, **each) for each in (poisoned, clean))
    assert all(torch.equal(found[name], expected[name]) for name in expected if name != "state")


@on(REFERENCE, EMULATORS[2], *GPUS)
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"tokens": 0}, {"channels": 0}], ids=str)
def test_empty_calls(backend, sizes):
    check(backend, replace(ODD, **sizes))


@on(GPUS[0])
def test_gradients_repeat_bit_for_bit(backend):
    first, second = (backend.run(with_gradients, WIDE, **WIDE.inputs()) for _ in range(2))
    assert all(torch.equal(bits(first[name]), bits(second[name])) for name in first)


@over(
    [
        Convolution("token", BF16, channels=264, batch=3, tokens=1, state=4),
        Convolution("tokens", F16, tokens=6, state=3, bias=True, residual=True, parameters=F32),
        Convolution("packed", F32, taps=3, channels=5, tokens=12, bounds=(1, 2, 2, 10), state=9, activation=None),
        Convolution("one-tap", F16, taps=1, tokens=2, state=0),
        Convolution("wide", BF16, channels=12288, batch=64, tokens=1, state=4, tier="full"),
    ]
)
def test_the_update_is_the_convolution_from_the_cache(backend, case):
    x = case.inputs()
    expected, state = causal_conv1d(**in_float64(x), activation=case.activation, output_final_state=True)
    x = backend.place(x)
    cache = x.pop("initial_state")
    with backend.selected():
        y, returned = causal_conv1d_update(**x, cache=cache, activation=case.activation)
    assert returned is cache
    assert_close(y, expected)
    assert torch.equal(cache.cpu(), state.to(cache.dtype))


@on(REFERENCE, EMULATORS[0], *GPUS)
def test_drafts_go_on_from_those_that_were_accepted(backend):
    """Three requests each verify up to three drafts a round. Their outputs are those of the tokens that were kept."""
    torch.manual_seed(0)
    weight, pool = backend.place((torch.randn(6, 4), torch.zeros(5, 6, 5)))
    slots, kept, accepted = [4, 0, 2], [torch.zeros(0, 6)] * 3, [1, 1, 1]
    for counts, accepting in (([3, 1, 2], [3, 1, 1]), ([2, 3, 3], [1, 2, 3]), ([3, 3, 1], [1, 1, 1])):
        x, bounds = torch.randn(sum(counts), 6), torch.tensor([0, *counts]).cumsum(0)
        steering = {"conv_state_indices": torch.tensor(slots), "num_accepted_tokens": torch.tensor(accepted)}
        with backend.selected():
            y, _ = causal_conv1d_update(
                backend.place(x), pool, weight=weight, **backend.place(steering | {"cu_seqlens": bounds})
            )
        for number, (drafts, found) in enumerate(zip(x.split(counts), y.split(counts), strict=True)):
            expected, _ = causal_conv1d(torch.cat([kept[number], drafts])[None].double(), weight.cpu().double())
            assert_close(found, expected[0, -len(drafts) :])
            kept[number] = torch.cat([kept[number], drafts[: accepting[number]]])
        accepted = accepting
    assert not pool[[1, 3]].any()


@on(REFERENCE, EMULATORS[3], *GPUS)
@pytest.mark.parametrize("accepted", [None, [1, 1, 1, 1, -7, 2**40]])
def test_bad_slots_and_counts_touch_no_other_state(backend, accepted):
    x = Convolution("", F16, batch=6, tokens=2, state=4).inputs()
    before, slots = x.pop("initial_state"), torch.tensor([-1, 6, 2**32 + 1, 0, 2, 4])
    steering = {"conv_state_indices": slots, "num_accepted_tokens": accepted and torch.tensor(accepted)}
    pool = backend.place(before.clone())
    with backend.selected():
        y, _ = causal_conv1d_update(**backend.place(x | steering), cache=pool, null_slot=0)
    assert not y[:4].any()
    assert torch.equal(pool[[0, 1, 3, 5]].cpu(), before[[0, 1, 3, 5]])
    # Counts are clamped to 1 and 2, the most that these states have room for.
    windows = before[[2, 4], :, 1:] if accepted is None else torch.stack([before[2, :, :3], before[4, :, 1:]])
    assert_close(y[4:], causal_conv1d(x["x"][4:].double(), x["weight"].double(), initial_state=windows.double())[0])


@on(EMULATORS[0], *GPUS)
def test_a_pool_may_have_its_channels_last(backend):
    x = backend.place(Convolution("", F16, tokens=2, state=3).inputs())
    expected, state = causal_conv1d(**in_float64(REFERENCE.place(x)), output_final_state=True)
    pool = x.pop("initial_state").mT.contiguous().mT
    with backend.selected():
        y, _ = causal_conv1d_update(**x, cache=pool)
    assert_close(y, expected)
    assert torch.equal(pool.cpu(), state.half())


@on(EMULATORS[0], GPUS[0])
def test_tokens_that_lie_in_the_pool_are_read_as_they_were(backend):
    """Each sequence's tokens are in the other's slot."""
    x = Convolution("", F16, batch=2, tokens=2, state=3).inputs()
    pool, weight, slots = backend.place((x["initial_state"], x["weight"], torch.tensor([1, 0])))
    expected, _ = causal_conv1d(pool.mT.cpu().double(), x["weight"].double(), initial_state=pool.cpu().flip(0).double())
    with backend.selected():
        assert_close(causal_conv1d_update(pool.mT, pool, weight=weight, conv_state_indices=slots)[0], expected)


@pytest.mark.parametrize("shape", [(3, 8), (1, 3, 8), (3, 1, 8), (3, 1, 2, 4), (1, 3, 2, 4)], ids=str)
def test_one_token_may_come_in_any_of_flas_shapes(shape):
    x = Convolution("", F32, channels=8, batch=3, tokens=1, state=4, residual=True).inputs()
    expected, state = causal_conv1d(**x, output_final_state=True)
    y, cache = causal_conv1d_update(x["x"].view(shape), x["initial_state"], x["residual"].view(shape), x["weight"])
    torch.testing.assert_close((y, cache), (expected.view(shape), state))


def test_channels_may_come_split_into_heads():
    x = Convolution("", F32, channels=8, residual=True).inputs()
    split = {name: x[name].unflatten(2, (2, 4)) for name in ("x", "residual")}
    assert torch.equal(causal_conv1d(**x | split)[0], causal_conv1d(**x)[0].unflatten(2, (2, 4)))


@pytest.mark.slow
def test_a_compiled_update_serves_every_batch():
    def step(x, cache, weight):
        return causal_conv1d_update(x, cache, weight=weight, activation="silu")[0]

    def inputs(batch):
        x = Convolution("", F16, batch=batch, tokens=1, state=4).inputs()
        return x["x"], x["initial_state"], x["weight"]

    program, (found, expected) = trilith.compile(step, *inputs(1), target="sm_80"), (inputs(3), in_float64(inputs(3)))
    assert_close(program(*found), step(*expected))
    assert torch.equal(found[1], expected[1].half())


@pytest.mark.slow
def test_a_compiled_function_may_keep_a_state_from_before_its_update():
    def branch(x, weight):
        _, state = causal_conv1d(x, weight, output_final_state=True)
        kept = state.clone()
        return *causal_conv1d_update(x, state, weight=weight), kept

    x = Convolution("", F16, tokens=2).inputs()
    inputs = x["x"], x["weight"]
    program = trilith.compile(branch, *inputs, target="sm_80")
    for found, expected in zip(program(*inputs), branch(*in_float64(inputs)), strict=True):
        assert_close(found, expected)


def zeros(*shape, dtype=F32):
    return torch.zeros(shape, dtype=dtype)


def counts(*values):
    return torch.tensor(values)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (causal_conv1d, {"weight": None}, "weight: found NoneType, expected a tensor"),
        (causal_conv1d, {"weight": zeros(8, 1, 4)}, r"weight: found shape \[8, 1, 4\], expected \[channel count, tap"),
        (causal_conv1d, {"weight": zeros(7, 4)}, r"x and weight: found shapes .* and \[7, 4\]"),
        (causal_conv1d, {"x": zeros(2, 8, 3)}, r"x and weight: .* \[2, 8, 3\] .* expected \[B, T, D\] and \[D, W\]"),
        (causal_conv1d_update, {"x": zeros(2, 8, 1)}, r"x and weight: found shapes \[2, 8, 1\] and \[8, 4\]"),
        (causal_conv1d, {"weight": zeros(8, 17)}, "weight: found 17 taps, expected at most 16"),
        (causal_conv1d, {"weight": zeros(8, 0)}, "weight: found tap count 0"),
        (causal_conv1d, {"x": zeros(2, 3, 8, dtype=torch.int32)}, "x: found torch.int32"),
        (causal_conv1d, {"x": zeros(2, 3, 2, 4), "residual": zeros(2, 3, 8)}, r"residual: .* \[2, 3, 2, 4\] like x"),
        (causal_conv1d, {"initial_state": zeros(2, 8, 2)}, "initial_state: found state length 2, expected from 3 to"),
        (causal_conv1d, {"initial_state": zeros(3, 8, 4)}, "initial_state: found request count 3, expected 2"),
        (causal_conv1d, {"activation": "relu"}, "activation: found 'relu'"),
        (causal_conv1d, {"backend": "fast"}, "backend: found 'fast'"),
        (causal_conv1d, {"cp_context": object()}, "cp_context: found object"),
        (causal_conv1d, {"cu_seqlens": counts(0, 3)}, "x: found batch 2, expected 1"),
        (causal_conv1d, {"x": zeros(1, 3, 8), "cu_seqlens": counts(0, 2, 1)}, "cu_seqlens: .* that ascend"),
        (causal_conv1d_update, {"cache": None}, "cache: found NoneType"),
        (causal_conv1d_update, {"cache": zeros(3, 8, 4)}, "cache: found 3 states, expected 2"),
        (causal_conv1d_update, {"cache": zeros(2, 8, 65)}, "cache: found state length 65, expected from 3 to 64"),
        (causal_conv1d_update, {"conv_state_indices": counts(0)}, "conv_state_indices: found request count 1"),
        (causal_conv1d_update, {"conv_state_indices": counts(1, 1)}, "conv_state_indices: found slot 1 in two"),
        (causal_conv1d_update, {"num_accepted_tokens": counts(1, 4)}, "num_accepted_tokens: .* from 1 to 3"),
        (causal_conv1d_update, {"x": zeros(2, 4, 8), "num_accepted_tokens": counts(1, 1)}, "cache: .* 6 or more"),
    ],
)
def test_errors_name_the_argument(op, changes, message, monkeypatch):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    given = {"x": zeros(2, 3, 8), "weight": zeros(8, 4)} | ({} if op is causal_conv1d else {"cache": zeros(2, 8, 5)})
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=f"^{message}"):
        op(**given | changes)
