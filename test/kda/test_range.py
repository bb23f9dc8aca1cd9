"""KDA keeps its accuracy wherever its inputs and its true results fit their dtypes, however large or small they are."""

from dataclasses import replace

import pytest
import torch

from test.backends import GPUS, Backend, bits, in_float64, on, parameter
from test.kda import test_backward_intra as intra
from test.kda.cases import TOLERANCES, Case, check
from test.kda.test_backward import GIVEN, GROUPED, SPLIT, TUNED, gradients, random_weights, rate_error
from test.kda.test_backward import TOLERANCES as GRADIENT_TOLERANCES
from test.kda.test_hard_inputs import BOUNDED
from trilith._torch.accuracy import relative_error
from trilith.kda import chunk_kda, fused_recurrent_kda

# Where they can, these have the programs of other tests.
SAFE = replace(TUNED, lengths=(70, 0))
UNNORMALISED = Case("unnormalised", key_width=64, dtype=torch.bfloat16, gate=5.0, options=(("safe_gate", True),))
WIDE = replace(SAFE, name="wide", key_width=256, value_width=32)
HALF = replace(GROUPED, lengths=(70,))
PLAIN = replace(GIVEN, lengths=(130, 0), gate=0.05)
LONG = replace(SPLIT, lengths=(0, 300, 0))
UNBOUNDED = replace(BOUNDED, name="unbounded", gate="softplus")
SCALED = Case("scaled", (140,), gate="bounded", fused=True)


def times(inputs, **factors):
    return inputs | {name: (inputs[name].double() * each).to(inputs[name].dtype) for name, each in factors.items()}


def fits(exact, dtype):
    limits = torch.finfo(dtype)
    return exact.abs().max() < limits.max and exact.square().mean().sqrt() > 2 * limits.tiny


def check_all_that_fits(backend, inputs, must_fit, d_output=1.0, d_state=1.0):
    """Judges the results and the gradients whose true values suit their dtypes, and insists on those it names."""
    factors = d_output, d_state
    weights = [
        (each.double() * factor).to(each.dtype) for each, factor in zip(random_weights(inputs), factors, strict=True)
    ]
    results = []
    found = gradients(inputs, weights, backend, results.append)
    expected = gradients(*in_float64((inputs, weights)), see=results.append)
    for each, (output, state) in zip((found, expected), results, strict=True):
        each |= {"output": output.detach().cpu(), "state": state.detach().cpu()}
    dtype = inputs["q"].dtype
    limits = {name: limit * (2 if dtype == torch.bfloat16 else 1) for name, limit in GRADIENT_TOLERANCES.items()}
    judged = [name for name in found if fits(expected[name], found[name].dtype)]
    assert set(must_fit.split()) <= set(judged)
    for name in judged:
        error = rate_error(inputs, found, expected) if name == "A_log" else relative_error(found[name], expected[name])
        assert error <= limits.get(name, TOLERANCES[dtype]), name


def on_one_emulator_and_all_gpus(*cases):
    """Each is a target for the emulator, or None, and a case."""
    pairs = [(each, case) for target, case in cases for each in (*[Backend("emulator", target)] * bool(target), *GPUS)]
    return pytest.mark.parametrize(
        ("backend", "case"), [parameter(*each) for each in pairs if each[0].takes(each[1].dtype)]
    )


BFLOAT16 = {
    "tiny queries": {"q": 1e-33},
    "tiny keys": {"k": 1e-33, "initial_state": 0},
    "tiny keys beside a state": {"k": 1e-30},
    "small queries and keys": {"q": 1e-12, "k": 1e-12},
    "huge queries": {"q": 1e30},
    "tiny values": dict.fromkeys(("v", "initial_state"), 2.0**-100),
    "huge values": dict.fromkeys(("v", "initial_state"), 2.0**100),
}


@pytest.mark.parametrize("factors", BFLOAT16.values(), ids=BFLOAT16)
@on_one_emulator_and_all_gpus(("sm_90a", SAFE), ("gfx950", UNNORMALISED), (None, WIDE))
def test_bfloat16_under_the_fastest_bounded_decay(backend, case, factors):
    inputs = case.inputs()
    if "dt_bias" in inputs:  # Half of the channels forget as fast as they may, and the others slowly.
        inputs["dt_bias"] = torch.tensor([4.0, -3.0]).repeat(case.key_width // 2)
    check_all_that_fits(backend, times(inputs, **factors), "output state q k v beta", d_state="q" not in factors)


@pytest.mark.parametrize("op", [chunk_kda, fused_recurrent_kda])
@on_one_emulator_and_all_gpus(("sm_90a", BOUNDED), ("sm_90a", UNBOUNDED))
def test_each_row_has_its_own_range(backend, case, op):
    inputs = replace(case, lengths=(70,)).inputs()
    inputs["g"].fill_(40.0 if case is BOUNDED else 0.0)
    sizes = 10.0 ** torch.tensor([0, -12, 25, -6, -30]).repeat(14).view(1, 70, 1, 1)
    inputs = times(inputs, q=sizes, k=sizes.flip(1).clamp(min=1e-7))
    found, expected = check(backend, op, inputs)[0].cpu(), chunk_kda(**in_float64(inputs))[0]
    assert max(relative_error(found[:, row::5], expected[:, row::5]) for row in range(5)) <= TOLERANCES[case.dtype]


@pytest.mark.parametrize("gate", [9.0, torch.inf])
@pytest.mark.parametrize("size", [1.0, 1e-25])
@on_one_emulator_and_all_gpus(("sm_90a", UNBOUNDED))
def test_steep_gates_that_begin_within_a_run(backend, case, gate, size):
    """From token 19 on, half of the channels decay by about bfloat16's range over 8 tokens, or at once."""
    inputs = times(replace(case, lengths=(64,)).inputs(), q=size, A_log=0, dt_bias=0)
    gentle = backend.run(chunk_kda, **inputs)[0]
    inputs["g"][:, 19:, :, ::2] = gate
    steep = check(backend, chunk_kda, inputs)[0]
    assert torch.equal(bits(gentle[:, :19]), bits(steep[:, :19]))


@on_one_emulator_and_all_gpus(("sm_90a", UNBOUNDED))
def test_a_nan_in_a_gate_is_not_floored(backend, case):
    inputs = replace(case, lengths=(20,)).inputs()
    inputs["g"][0, 5, 0, 3] = torch.nan
    assert backend.run(chunk_kda, **inputs)[0][:, 5:].isnan().all()


@on_one_emulator_and_all_gpus(("sm_90a", BOUNDED), ("sm_90a", UNBOUNDED))
def test_a_tiny_future_changes_no_bit_of_the_past(backend, case):
    inputs = replace(case, lengths=(50,)).inputs()
    later = torch.where(torch.arange(50) < 21, 1.0, 1e-20).view(1, 50, 1, 1)
    first, second = (backend.run(chunk_kda, **each)[0][:, :21] for each in (inputs, times(inputs, q=later, k=later)))
    assert torch.equal(bits(first), bits(second))


FLOAT16 = {
    "large state": ({"initial_state": 3e4}, "output state q k v initial_state", 1e-2, 1e-2),
    "tiny state": ({"initial_state": 1e-30, "v": 0}, "state v initial_state", 1, 1),
    "small values": ({"initial_state": 0, "v": 1e-6}, "state v initial_state", 1, 1),
    "weak writes": ({"initial_state": 0, "beta": 1e-3, "v": 1e-3}, "state", 1, 1),
    "writes that round to zero": ({"initial_state": 0, "beta": 1e-3, "v": 1e-6}, "state", 1, 1),
    "large values": ({"initial_state": 0, "v": 1.2e4}, "output state q k v", 1e-2, 1e-2),
    "tiny gradient": ({}, "initial_state", 0, 1e-25),
    "large gradient": ({"initial_state": 1e-3, "v": 1e-3}, "k initial_state", 1, 1e6),
    "small gradient of the output": ({}, "initial_state", 1e-4, 0),
}


@pytest.mark.parametrize("sizes", FLOAT16.values(), ids=FLOAT16)
@on_one_emulator_and_all_gpus(("sm_75", HALF), ("gfx950", PLAIN))
def test_float16_with_states_outside_its_range(backend, case, sizes):
    factors, *rest = sizes
    check_all_that_fits(backend, times(case.inputs(), **factors), *rest)


@on_one_emulator_and_all_gpus(("sm_75", HALF))
def test_a_state_that_only_the_weakest_writes_build(backend, case):
    inputs = times(case.inputs(), initial_state=0)
    check_all_that_fits(backend, inputs | {"beta": inputs["beta"] - 20}, "state A_log dt_bias initial_state")


@on_one_emulator_and_all_gpus(("sm_90a", SAFE))
def test_a_beta_whose_square_underflows_has_its_gradient(backend, case):
    inputs = case.inputs()
    inputs["beta"] -= 60
    inputs["beta"][:, ::5] = -1000
    check_all_that_fits(backend, inputs, "q k v g beta")


@on_one_emulator_and_all_gpus(("sm_90a", LONG))
def test_a_split_carries_such_states_too(backend, case):
    check_all_that_fits(backend, times(case.inputs(), initial_state=1e7, q=1e-3), "output state k", 1e-2, 1e-5)
    check_all_that_fits(backend, times(case.inputs(), initial_state=1e-20, v=0), "state initial_state", 0, 1e-9)


@on_one_emulator_and_all_gpus(("sm_80", SCALED))
def test_a_tiny_scale_reads_a_huge_state(backend, case):
    inputs = times(case.inputs(), initial_state=1e9) | {"scale": 1e-7}
    check_all_that_fits(backend, inputs, "output state q k g beta", d_state=1e-7)


@on_one_emulator_and_all_gpus(("gfx950", PLAIN))
def test_the_first_gate_tames_a_huge_state(backend, case):
    inputs = times(case.inputs(), initial_state=1e12)
    inputs["g"][:, 0] = -26.0
    check_all_that_fits(backend, inputs, "output state q k v g beta initial_state")


@pytest.mark.parametrize("size", [1e-20, 1e20])
@on(intra.TURING, GPUS[0], GPUS[2])
def test_the_intra_stage_takes_gradients_of_any_size(backend, size):
    inputs = intra.GENERAL.inputs()
    intra.check(backend, times(inputs, **dict.fromkeys(("dAqk", "dAkk", "dq", "dk", "db", "dg"), size)))


@intra.tuned_kernel
def test_the_tuned_intra_stage_takes_tiny_operands(backend):
    inputs = replace(intra.TUNED, lengths=(64, 0, 0, 0)).inputs()
    inputs["g"] = torch.arange(1, 65).view(1, 64, 1, 1).expand_as(inputs["g"]) * -7.0
    intra.check(backend, times(inputs, q=1e-30, k=1e-30, dq=0, dk=0, db=1e-30, dg=1e-30))
