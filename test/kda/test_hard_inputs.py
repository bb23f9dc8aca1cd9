"""Inputs that have broken other KDA kernels, and properties that hold whatever the inputs.

Most tests share a few static configurations, so that each costs a run and not a compilation.
"""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, Backend, bits, misaligned, parameter, rearranged, strided
from test.kda.cases import TOLERANCES, Case, assert_matches, check, expected_results
from trilith._torch.accuracy import relative_error
from trilith.kda import chunk_kda, fused_recurrent_kda

BF16 = torch.bfloat16
GIVEN = Case("given", packed=True, key_width=32, value_width=16)
BOUNDED = Case("bounded", packed=True, key_width=64, value_width=16, gate="bounded", fused=True, dtype=BF16)
SOFTPLUS = replace(BOUNDED, name="softplus", gate="softplus", dtype=torch.float16, v_first=True)
_EMULATED = {GIVEN: EMULATORS[2], BOUNDED: EMULATORS[0], SOFTPLUS: EMULATORS[3]}


def across(*cases, reference=False):
    """Each case on one of the emulator's targets, and on every GPU target that takes it."""
    pairs = [(each, case) for case in cases for each in (*[REFERENCE] * reference, _EMULATED[case], *GPUS)]
    return pytest.mark.parametrize(
        ("backend", "case"), [parameter(*pair) for pair in pairs if pair[0].takes(pair[1].dtype)]
    )


def draw(case, *lengths, seed=0):
    return replace(case, lengths=lengths).inputs(seed)


def cut(inputs, first, stop):
    """Some of the tokens, as one sequence."""
    tokens = {name: inputs[name][:, first:stop] for name in ("q", "k", "v", "g", "beta")}
    return inputs | tokens | {"cu_seqlens": torch.tensor([0, stop - first], dtype=torch.int32)}


def same_bits(first, second):
    return torch.equal(bits(first.cpu().contiguous()), bits(second.cpu().contiguous()))


@pytest.mark.parametrize("gate", [-30.0, -1000.0, -torch.inf])
@across(GIVEN, reference=True)
def test_strong_decay_leaves_only_the_tokens_own_write(backend, case, gate):
    inputs = draw(case, 70)
    inputs["g"].fill_(gate)
    q, k, v, beta = (inputs[name].double() for name in ("q", "k", "v", "beta"))
    expected = case.key_width**-0.5 * beta[..., None] * (q * k).sum(3, keepdim=True) * v
    assert relative_error(backend.run(chunk_kda, **inputs)[0].cpu(), expected) <= TOLERANCES[case.dtype]


@across(GIVEN)
def test_slow_gates_survive_beside_huge_ones(backend, case):
    inputs = draw(case, 200)
    inputs["g"][torch.rand(inputs["g"].shape, generator=torch.Generator().manual_seed(0)) < 0.03] = -1e6
    check(backend, chunk_kda, inputs)


@pytest.mark.parametrize("raw", [-40.0, 40.0])
@across(BOUNDED, SOFTPLUS)
def test_gates_at_either_end_of_their_range(backend, case, raw):
    inputs = draw(case, 130)
    inputs["g"].fill_(raw)
    check(backend, chunk_kda, inputs)


@across(BOUNDED)
def test_a_tiny_scale_keeps_what_the_state_gives(backend, case):
    check(backend, chunk_kda, draw(case, 70) | {"scale": -1e-6})


@across(BOUNDED)
def test_the_fastest_bounded_decay_forgets_at_the_right_rate(backend, case):
    """Only one token of each sequence writes, so each later output is what is left of that write."""
    lengths = 12, 38, 70  # That token starts a chunk, or comes shortly before its middle or its end.
    inputs, rows = draw(case, *lengths), [stop - 12 + step for stop in accumulate(lengths) for step in range(12)]
    inputs["g"].fill_(40.0)
    inputs["q"] = inputs["k"] = inputs["k"][:, :1].expand_as(inputs["k"])
    inputs["beta"].fill_(-1000)[:, rows[::12]] = 1
    inputs["initial_state"].zero_()
    (output, states), (right_output, right_states) = backend.run(chunk_kda, **inputs), expected_results(inputs)
    assert max(relative_error(output[:, row].cpu(), right_output[:, row]) for row in rows) < 0.02
    assert max(map(relative_error, states.cpu(), right_states)) < 0.02


@pytest.mark.parametrize(("logit", "spread"), [(3.0, 0), (8.0, 0), (3.0, 0.3)])
@across(BOUNDED, SOFTPLUS)
def test_repeated_keys(backend, case, logit, spread):
    inputs = draw(case, 256)
    inputs["q"] = inputs["k"] = inputs["k"][:, :1] + spread * inputs["k"]
    inputs["g"].fill_(-12.0)
    inputs["beta"].fill_(logit)
    for name in ("A_log", "dt_bias", "initial_state"):
        inputs[name].zero_()
    check(backend, chunk_kda, inputs, tolerance=0.04 if case.dtype == BF16 else 0.008)


@across(BOUNDED, SOFTPLUS)
def test_keys_that_all_lean_one_way_and_rows_of_zeros(backend, case):
    inputs = draw(case, 150)
    for name in ("q", "k", "v"):
        inputs[name].abs_()
    inputs["q"][:, 3::7], inputs["k"][:, 5::11] = 0, 0
    check(backend, chunk_kda, inputs)


@pytest.mark.parametrize("known", [21, 64, 100])
@across(BOUNDED, SOFTPLUS)
def test_the_future_changes_no_bit_of_the_past(backend, case, known):
    inputs, other = draw(case, 120), draw(case, 120, seed=1)
    whole, _ = backend.run(chunk_kda, **inputs)
    for name in ("q", "k", "v", "g", "beta"):
        inputs[name][:, known:] = other[name][:, known:] * 8
    assert same_bits(backend.run(chunk_kda, **inputs)[0][:, :known], whole[:, :known])
    assert same_bits(backend.run(chunk_kda, **cut(inputs, 0, known))[0], whole[:, :known])


@pytest.mark.parametrize("op", [chunk_kda, fused_recurrent_kda])
@pytest.mark.parametrize("lengths", [(0,), (0, 5, 0)])
@across(GIVEN, reference=True)
def test_an_empty_sequence_keeps_its_state(backend, case, lengths, op):
    inputs = draw(case, *lengths)
    _, state = check(backend, op, inputs)
    assert same_bits(state[::2], inputs["initial_state"][::2])


@pytest.mark.parametrize("op", [chunk_kda, fused_recurrent_kda])
@across(GIVEN, reference=True)
def test_tokens_outside_every_sequence_give_zeros_and_spoil_nothing(backend, case, op):
    inputs = draw(case, 60, 90) | {"cu_seqlens": torch.tensor([3, 20, 70], dtype=torch.int32)}
    for name in ("q", "k", "v", "g", "beta"):
        inputs[name][:, :3] = inputs[name][:, 70:] = torch.nan
    output, _ = check(backend, op, inputs)
    assert not output[:, :3].any() and not output[:, 70:].any()


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [[0, 90, 10], [-5, 20, 2**31 - 1], [70, 70, 0]])
@pytest.mark.parametrize("case", [GIVEN, BOUNDED], ids=str)
def test_wrong_boundaries_reach_no_memory_outside_the_tensors(case, bounds):
    """The emulator refuses any such access."""
    inputs = draw(case, 20, 50) | {"cu_seqlens": torch.tensor(bounds, dtype=torch.int32)}
    output, state = _EMULATED[case].run(chunk_kda, **inputs)
    assert (output.shape, state.shape) == (inputs["v"].shape, inputs["initial_state"].shape)


@across(GIVEN)
def test_a_decay_that_16_bits_would_round_to_1(backend, case):
    """Nothing is written, so the state only decays: to 0.92, and not to 1."""
    inputs = draw(case, 1024)
    inputs["g"].fill_(-8e-5)
    inputs["beta"].zero_()
    for op in (chunk_kda, fused_recurrent_kda):
        _, state = backend.run(op, **inputs)
        assert relative_error(state.cpu(), expected_results(inputs)[1]) < 2e-4


@across(BOUNDED)
def test_decoding_keeps_its_transforms_in_float32(backend, case):
    """To pass the norm, the gate or beta's sigmoid through 16 bits would cost a hundred times this."""
    inputs = draw(case, 9)
    _, state = backend.run(fused_recurrent_kda, **inputs)
    assert relative_error(state.cpu(), expected_results(inputs)[1]) < 1e-5


@across(GIVEN)
def test_short_last_chunks_and_then_a_gate_of_another_dtype(backend, case):
    inputs = draw(case, 63, 500)
    check(backend, chunk_kda, inputs)
    check(backend, chunk_kda, inputs | {"g": inputs["g"].half()})


@pytest.mark.parametrize("layout", [strided, misaligned])
@across(BOUNDED)
def test_the_layout_of_the_inputs_changes_nothing(backend, case, layout):
    inputs = backend.place(draw(case, 9, 63))
    found, expected = backend.run(chunk_kda, **rearranged(layout, inputs)), backend.run(chunk_kda, **inputs)
    assert all(map(same_bits, found, expected))


@pytest.mark.parametrize("seed", range(3))
@across(BOUNDED, SOFTPLUS)
def test_a_packed_sequence_equals_the_same_sequence_alone(backend, case, seed):
    chance = random.Random(seed)
    lengths = [chance.choice([0, 1, 63, 64, 65, chance.randrange(140)]) for _ in range(4)]
    inputs = draw(case, *lengths, seed=seed)
    output, states = check(backend, chunk_kda, inputs)
    for number in range(len(lengths)):
        first, stop = inputs["cu_seqlens"][number : number + 2].tolist()
        alone = cut(inputs, first, stop) | {"initial_state": inputs["initial_state"][number, None]}
        assert all(map(same_bits, backend.run(chunk_kda, **alone), (output[:, first:stop], states[number, None])))


@pytest.mark.parametrize("seed", range(3))
@across(BOUNDED, SOFTPLUS)
def test_prefill_then_decode_equals_one_long_run(backend, case, seed):
    prompt = random.Random(seed).randrange(1, 140)
    inputs = draw(case, prompt + 4, seed=seed)
    outputs, state = [], inputs["initial_state"]
    steps = [(chunk_kda, 0, prompt), (fused_recurrent_kda, prompt, prompt + 1)]
    for op, first, stop in [*steps, (fused_recurrent_kda, prompt + 1, prompt + 4)]:
        output, state = backend.run(op, **cut(inputs, first, stop) | {"initial_state": state})
        outputs.append(output)
    assert_matches((torch.cat(outputs, 1), state), expected_results(inputs), case.dtype)


@pytest.mark.gpu
@pytest.mark.gpu_memory(36)
def test_offsets_past_32_bits():
    backend, length = Backend("gpu", "sm_90a"), 2**18 + 200
    tail = backend.place(replace(BOUNDED, lengths=(100,), value_heads=64, key_width=128, value_width=128).inputs())
    inputs = tail | {"cu_seqlens": torch.tensor([length - 100, length], dtype=torch.int32, device="cuda")}
    for name in ("q", "k", "v", "g", "beta"):
        inputs[name] = tail[name].new_empty(1, length, *tail[name].shape[2:])
        inputs[name][:, -100:] = tail[name]
    for op in (chunk_kda, fused_recurrent_kda):
        with backend.selected():
            (output, state), expected = op(**inputs), op(**tail)
        assert all(map(same_bits, (output[:, -100:], state), expected))
        del output
