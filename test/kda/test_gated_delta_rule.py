"""The gated delta rule against the float64 recurrence. Hard inputs reuse the programs of the plain ones."""

import math
from dataclasses import replace

import pytest
import torch

import trilith
from test.backends import GPUS, Backend, bits, in_float64, on
from test.kda import test_backward as backward
from test.kda.cases import Case, assert_matches, check, expected_results
from test.kda.test_range import BFLOAT16, FLOAT16, check_all_that_fits, on_one_emulator_and_all_gpus, times
from trilith.kda import chunk_gated_delta_rule, chunk_kda, fused_recurrent_gated_delta_rule, fused_recurrent_kda

QWEN = Case("qwen", (70, 0, 9), True, 1, 2, 128, 128, torch.bfloat16, "softplus", True, head_gate=True)
OLMO = Case("olmo", (70,), False, 1, 1, 96, 192, gate="softplus", fused=True, head_gate=True, v_first=True)
OLMO = replace(OLMO, options=(("allow_neg_eigval", True),))
GIVEN = Case("given", (130, 3), True, 1, 2, gate=0.05, head_gate=True)
FLOAT32 = Case("float32", key_width=20, value_width=12, dtype=torch.float32, gate=0.3, head_gate=True)
SPLIT = replace(backward.SPLIT, head_gate=True)
ON_GPUS = (
    replace(QWEN, name="many-chunks", lengths=(*[65] * 70, 300), heads=2, value_heads=8),
    replace(QWEN, name="float16", lengths=(200, 200), packed=False, dtype=torch.float16),
    replace(QWEN, name="narrow", key_width=64, value_width=64, value_heads=3),
    replace(QWEN, name="wide", key_width=256, value_width=72),
    replace(QWEN, name="unaligned", key_width=36, value_width=20),
    replace(QWEN, name="unaligned-values", value_heads=3, value_width=20),
    replace(QWEN, name="split-undecayed", lengths=(0, 530, 5), gate=0.002, options=SPLIT.options),
    SPLIT,
)
EMULATED = ("sm_90a", QWEN), ("sm_75", OLMO), ("gfx950", GIVEN), ("sm_80", FLOAT32)


def check_both_ways(backend, inputs):
    results = []
    found = backward.check(backend, inputs, see=lambda pair: results.append([each.detach() for each in pair]))
    assert_matches(*results, inputs["q"].dtype)
    return found


def repeated(inputs):
    """The same problem, for KDA."""
    width = inputs["q"].shape[3]
    bias = {"dt_bias": inputs["dt_bias"].repeat_interleave(width)} if "dt_bias" in inputs else {}
    return inputs | bias | {"g": inputs["g"][..., None].repeat(1, 1, 1, width)}


@pytest.mark.parametrize("case", [QWEN, GIVEN], ids=str)
def test_the_reference_is_that_of_kda_with_the_gate_repeated(case):
    inputs = in_float64(case.inputs())
    torch.testing.assert_close(chunk_gated_delta_rule(**inputs), chunk_kda(**repeated(inputs)), rtol=0, atol=1e-14)


@on_one_emulator_and_all_gpus(*EMULATED, *((None, case) for case in ON_GPUS))
def test_results_and_gradients(backend, case):
    check_both_ways(backend, case.inputs())


@on_one_emulator_and_all_gpus(("sm_90a", QWEN))
def test_tiles_that_are_saved_without_their_decays_give_the_same_bits(backend, case):
    inputs = case.inputs()
    expected, found = (check_both_ways(backend, inputs | {"disable_recompute": each}) for each in (False, True))
    assert [name for name in expected if not torch.equal(bits(found[name]), bits(expected[name]))] == []


@on_one_emulator_and_all_gpus(("gfx950", GIVEN), ("sm_80", FLOAT32))
def test_slow_gates_survive_beside_huge_and_infinite_ones(backend, case):
    inputs = case.inputs()
    inputs["g"][:, 3:40:2], inputs["g"][:, 41], inputs["g"][:, 66] = -171.3, -math.inf, -1e30
    found = check_both_ways(backend, inputs)
    assert not found["g"][:, [41, 66]].any()


@pytest.mark.parametrize("gate", [0.0, -9.0, -math.inf])
@on_one_emulator_and_all_gpus(("sm_80", FLOAT32))
def test_one_gate_throughout(backend, case, gate):
    inputs = case.inputs()
    check_both_ways(backend, inputs | {"g": torch.full_like(inputs["g"], gate)})


@on_one_emulator_and_all_gpus(("sm_90a", QWEN))
def test_a_repeated_key_that_hardly_decays(backend, case):
    inputs = case.inputs()
    inputs |= {"k": inputs["k"][:, :1].expand_as(inputs["k"]).clone(), "g": inputs["g"] - 12}
    check(backend, chunk_gated_delta_rule, inputs, 0.04)


@on_one_emulator_and_all_gpus(("sm_90a", QWEN))
def test_neither_the_future_nor_another_sequence_changes_a_bit(backend, case):
    inputs = case.inputs()
    later = torch.where(torch.arange(79) < 21, 1.0, -3.0).view(1, 79, 1)
    changed = times(inputs, g=later, beta=later, **dict.fromkeys("qkv", later[..., None]))
    changed["g"][:, 70:] = changed["k"][:, 70:] = math.nan
    first, second = (backend.run(chunk_gated_delta_rule, **each)[0] for each in (inputs, changed))
    assert torch.equal(bits(first[:, :21]), bits(second[:, :21]))
    assert second[:, :70].isfinite().all() and second[:, 70:].isnan().all()


@pytest.mark.parametrize("name", ["tiny queries", "huge queries", "tiny values"])
@on_one_emulator_and_all_gpus(("sm_90a", QWEN))
def test_the_range_of_bfloat16(backend, case, name):
    check_all_that_fits(backend, times(case.inputs(), **BFLOAT16[name]), "output state q k v beta", d_state=0)


@on_one_emulator_and_all_gpus(("sm_90a", replace(QWEN, name="unnormalised", gate=0.05, fused=False)))
def test_the_first_gate_tames_a_state_that_huge_queries_read(backend, case):
    inputs = times(case.inputs(), q=1e30, initial_state=1e12)
    inputs["g"][:, [0, 70]] = -30.0
    check(backend, chunk_gated_delta_rule, inputs)


@pytest.mark.parametrize("sizes", FLOAT16.values(), ids=FLOAT16)
@on_one_emulator_and_all_gpus(("gfx950", GIVEN))
def test_float16_with_states_outside_its_range(backend, case, sizes):
    factors, *rest = sizes
    check_all_that_fits(backend, times(case.inputs(), **factors), *rest)


@on_one_emulator_and_all_gpus(("gfx950", GIVEN))
def test_the_first_gate_tames_a_huge_state(backend, case):
    inputs = times(case.inputs(), initial_state=1e12)
    inputs["g"][:, [0, 130]] = -26.0
    check_all_that_fits(backend, inputs, "output state q k v g beta initial_state")


@on_one_emulator_and_all_gpus(("sm_90a", QWEN), ("sm_75", OLMO))
def test_decoding(backend, case):
    check(backend, fused_recurrent_gated_delta_rule, replace(case, lengths=(3, 3)).inputs())


@on(Backend("emulator", "gfx950"), GPUS[0])
def test_decoding_from_a_pool(backend):
    inputs = replace(GIVEN, lengths=(2, 1)).inputs()
    output, states = expected_results(inputs)
    pool = torch.cat([inputs["initial_state"].flip(0), torch.ones_like(inputs["initial_state"])])
    given = backend.place(inputs | {"initial_state": pool, "ssm_state_indices": torch.tensor([1, 0])})
    with backend.selected():
        found, pool = fused_recurrent_gated_delta_rule(**given)
    assert pool is given["initial_state"] and (pool[2:] == 1).all()
    assert_matches((found, pool[:2].flip(0)), (output, states), torch.float16)


def test_the_other_forms_of_flas_recurrence():
    inputs = in_float64(replace(OLMO, lengths=(4,), key_width=6, value_width=5).inputs())
    gk = -torch.rand_like(inputs["k"])
    log_decays = -inputs["A_log"].exp() * torch.nn.functional.softplus(inputs["g"] + inputs["dt_bias"])
    given = inputs | {"use_gate_in_kernel": False}
    for ours, kda in (
        (inputs | {"gk": gk}, {"g": log_decays[..., None] + gk}),
        (given | {"g": None, "gk": gk}, {"g": gk}),
        (given | {"g": None, "beta": None}, {"g": 0 * gk, "beta": torch.ones_like(inputs["beta"])}),
    ):
        torch.testing.assert_close(fused_recurrent_gated_delta_rule(**ours), fused_recurrent_kda(**given | kda))


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (chunk_gated_delta_rule, {"g": torch.zeros(1, 79, 2, 128)}, r"g: found shape \[1, 79, 2, 128\], expected"),
        (chunk_gated_delta_rule, {"dt_bias": torch.zeros(256)}, r"dt_bias: found value head count 256"),
        (chunk_gated_delta_rule, {"A_log": None}, "A_log: found None"),
        (chunk_gated_delta_rule, {"chunk_size": 48}, "chunk_size: found 48, expected 16 or 32 or 64"),
        (chunk_kda, {}, r"g: found shape \[1, 79, 2\], expected"),
        (fused_recurrent_gated_delta_rule, {"gk": torch.zeros(3)}, r"gk: found shape \[3\], expected \[1, 79, 2, 128"),
        (fused_recurrent_gated_delta_rule, {"gv": torch.zeros(3)}, "gv: found Tensor"),
        (fused_recurrent_gated_delta_rule, {"g": None}, "g: found None"),
    ],
)
def test_errors_name_the_argument(op, change, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        op(**QWEN.inputs() | change)


BROADCASTS = {
    "expanded": lambda g: g[..., None].expand(-1, -1, -1, 32),
    "repeated": lambda g: g[..., None].repeat(1, 1, 1, 32),
    "interleaved": lambda g: g[..., None].repeat_interleave(32, 3),
    "converted": lambda g: g[..., None].half().expand(-1, -1, -1, 32).float().contiguous(),
    "one head": lambda g: g[:, :, :1, None].expand(-1, -1, 2, 32),
}


def compiled_with(broadcast, inputs):
    def attend(q, k, v, g, beta, state, bounds):
        return chunk_kda(q, k, v, broadcast(g), beta, None, state, True, cu_seqlens=bounds)

    tensors = [inputs[name] for name in ("q", "k", "v", "g", "beta", "initial_state", "cu_seqlens")]
    return attend, trilith.compile(attend, *tensors, target="gfx950"), tensors


def gate_ranks(program):
    lines = [line for line in program.ir("composite").splitlines() if '"kda.chunk"' in line]
    return [line.split("tensor<")[4].split(">")[0].count("x") for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("broadcast", BROADCASTS.values(), ids=BROADCASTS)
def test_a_pass_finds_a_gate_that_was_broadcast(broadcast):
    attend, program, tensors = compiled_with(broadcast, replace(GIVEN, lengths=(9, 3)).inputs())
    assert gate_ranks(program) == [3]
    assert_matches(program(*tensors), attend(*in_float64(tensors)), torch.float16)


@pytest.mark.slow
def test_a_gate_that_differs_by_channel_stays():
    _, program, _ = compiled_with(lambda g: g[:, :, None].repeat(1, 1, 2, 16), replace(GIVEN, lengths=(9, 3)).inputs())
    assert gate_ranks(program) == [4]
