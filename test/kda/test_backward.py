"""The gradients of `chunk_kda` against those of the float64 recurrence.

A configuration takes seconds to compile, so each target's emulator gets one, and hard inputs reuse them.
"""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad, softplus
from torch.utils._python_dispatch import TorchDispatchMode

from test.backends import EMULATORS, GPUS, REFERENCE, Backend, bits, in_float64, on, parameter, strided
from test.kda.cases import Case, assert_matches, chunked
from trilith._torch.accuracy import relative_error
from trilith._torch.declared import DECLARED
from trilith.dialect.kda import ChunkBackward
from trilith.kda import chunk_kda, fused_kda_gate

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")

# FLA's for float16. Its limit on A_log only warns, so that gets the limit of the gates which it is a sum over.
TOLERANCES = {"q": 0.007, "k": 0.008, "v": 0.007, "initial_state": 0.007, "dt_bias": 0.005}
TOLERANCES |= dict.fromkeys(("g", "beta", "A_log"), 0.015)

SAFE = (("safe_gate", True),)
TUNED = Case("tuned", (70, 0, 9), True, 1, 1, 128, 128, torch.bfloat16, "bounded", True, options=SAFE)
GROUPED = Case("grouped", (70, 70), False, 1, 2, 80, 40, gate="softplus", fused=True, v_first=True)
GIVEN = Case("given", (130, 3), True, 2, 2, gate=1.0)
FLOAT32 = Case(
    "float32", (70,), key_width=20, value_width=12, dtype=torch.float32, gate="bounded", fused=True, state=False
)
FLOAT32 = replace(FLOAT32, options=(("allow_neg_eigval", True), ("A_log", None), ("output_final_state", False)))
UNBOUNDED = replace(TUNED, name="unbounded", lengths=(300, 200), packed=False, gate="softplus", options=())
WIDE = Case("wide", (150,), key_width=256, value_width=192, dtype=torch.bfloat16, fused=True, options=SAFE)
SPLIT = Case("split", (0, 530, 5), True, key_width=64, value_width=64, gate=0.002, options=(("split_sequences", True),))
SPLIT_BATCH = replace(
    SPLIT, name="split-batch", lengths=(260, 260), packed=False, key_width=72, value_width=24, v_first=True
)
ADJOINT = replace(SPLIT, name="adjoint", key_width=72, value_width=24, dtype=torch.bfloat16)
LONG = Case("long", (2100,), key_width=128, value_width=128, dtype=torch.bfloat16, gate=0.002)

EMULATED = {"sm_90a": TUNED, "sm_75": GROUPED, "gfx950": GIVEN, "sm_80": FLOAT32}
HOPPER, CDNA = Backend("emulator", "sm_90a"), Backend("emulator", "gfx950")
bounded_kernels, given_kernels = on(HOPPER, GPUS[0]), on(CDNA, GPUS[0])


def gradients(inputs, weights, backend=REFERENCE, see=lambda results: None):
    """Of the sum of each result times its weight. A weight of None leaves that result out."""
    inputs = backend.place(inputs)
    leaves = {name: inputs[name].detach().requires_grad_() for name in DIFFERENTIABLE if inputs.get(name) is not None}
    results = backend.run(chunked, **inputs | leaves)
    see(results)
    pairs = [pair for pair in zip(results, backend.place(weights), strict=True) if all(x is not None for x in pair)]
    outputs, cotangents = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), cotangents, materialize_grads=True)
    return {name: each.cpu() for name, each in zip(leaves, found, strict=True)}


def random_weights(inputs):
    generator = torch.Generator().manual_seed(1)
    likes = inputs["v"], inputs.get("initial_state")
    return [None if like is None else torch.randn(like.shape, generator=generator).to(like.dtype) for like in likes]


def rate_error(inputs, found, expected):
    """A_log's gradient is a sum that may cancel to nearly nothing, so it is judged by the size of its terms."""
    x = inputs["g"].double() + inputs["dt_bias"].view(inputs["g"].shape[2:])
    terms = expected["g"] * (x if inputs.get("lower_bound") else softplus(x) / x.sigmoid())
    return (found["A_log"] - expected["A_log"]).norm() / max(terms.norm(), expected["A_log"].norm(), 1e-30)


def check(backend, inputs, weights=None, names=DIFFERENTIABLE, see=lambda results: None):
    """`see` is given the results of the forward pass: the backend's, and then the exact ones."""
    weights, dtype = weights or random_weights(inputs), inputs["q"].dtype
    found, expected = gradients(inputs, weights, backend, see), gradients(*in_float64((inputs, weights)), see=see)
    for name in found.keys() & names:
        error = rate_error(inputs, found, expected) if name == "A_log" else relative_error(found[name], expected[name])
        assert found[name].dtype == inputs[name].dtype
        assert error <= {torch.float32: 2e-5, torch.float16: TOLERANCES[name]}.get(dtype, 2 * TOLERANCES[name]), name
    return found


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *(parameter(Backend("emulator", target), case) for target, case in EMULATED.items()),
        *(parameter(GPUS[0], case) for case in (*EMULATED.values(), UNBOUNDED, WIDE)),
        parameter(GPUS[0], replace(TUNED, name="many-chunks", lengths=(*[65] * 70, 300))),
        parameter(GPUS[1], TUNED),
        parameter(GPUS[2], GROUPED),
    ],
)
def test_gradients(backend, case):
    check(backend, case.inputs())


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        parameter(HOPPER, ADJOINT),
        *(parameter(GPUS[0], case) for case in (ADJOINT, SPLIT_BATCH, LONG)),
    ],
)
def test_a_split_carries_gradients_across_its_segments(backend, case):
    """Little is written and hardly anything decays, so each segment's gradients depend on all the others."""
    inputs, results = case.inputs(), []
    check(backend, inputs | {"beta": inputs["beta"] / 16}, see=results.append)
    assert_matches(*([each.detach().cpu() for each in pair] for pair in results), case.dtype)


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        parameter(REFERENCE, GIVEN),
        parameter(CDNA, GIVEN),
        *(
            parameter(GPUS[0], case)
            for case in (TUNED, GROUPED, GIVEN, FLOAT32, SPLIT, replace(GROUPED, head_gate=True))
        ),
    ],
)
def test_without_recomputing_the_gradients_have_the_same_bits(backend, case):
    """In float16, these sizes give a unit to every tile that is saved."""
    inputs = case.inputs()
    if case is GIVEN:
        inputs["g"][0, 0] = -20
        inputs["beta"][0, 64:] *= 1e-5
        inputs |= {"initial_state": inputs["initial_state"] * 1e14, "scale": 1e-6}
    weights = random_weights(inputs)
    expected, found = (gradients(inputs | {"disable_recompute": each}, weights, backend) for each in (False, True))
    assert expected["v"].isfinite().all()
    assert [name for name in expected if not torch.equal(bits(found[name]), bits(expected[name]))] == []


def test_only_disable_recompute_saves_more_than_the_inputs():
    x, beta = (torch.empty(1, 640, 1, *width, dtype=torch.bfloat16, device="meta") for width in ([128], []))

    def saved_bytes(**options):
        output, _ = chunk_kda(x.requires_grad_(), x, x, x, beta, **options)
        return sum(each.nbytes for each in output.grad_fn.saved_tensors) / 640

    assert saved_bytes() == 4 * 256 + 2
    assert 2030 < saved_bytes(disable_recompute=True) - saved_bytes() < 2080


@on(Backend("emulator", "sm_80"), *GPUS)
def test_raw_gates_of_float32_fit_beside_16_bit_inputs(backend):
    inputs = Case("wide-gates", (9,), key_width=96, value_width=64, gate="softplus").inputs()
    inputs["g"] = inputs["g"].float()
    inputs["g"][:, 2::4, :, ::3] = 1e7  # Their gradients are rounding, which A_log's must not multiply by that.
    check(backend, inputs)


@pytest.mark.parametrize("split", [False, True])
def test_the_backward_pass_splits_when_the_forward_one_does(split):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function is torch.ops.trilith.kda_chunk_backward.default:
                self.split = dict(zip(DECLARED[ChunkBackward].parameters, arguments, strict=True))["split"]
            return function(*arguments, **(keywords or {}))

    x = torch.empty(1, 9, 2, 16, device="meta", requires_grad=True)
    with Spy() as spy:
        chunk_kda(x, x, x, x, x[..., 0], split_sequences=split)[0].sum().backward()
    assert spy.split is split


@pytest.mark.parametrize("gate", [0.5, "softplus", "bounded"])
def test_gradcheck_of_the_reference(gate):
    inputs = in_float64(Case("tiny", (3, 0, 2), True, 1, 2, 3, 2, gate=gate, fused=True, v_first=True).inputs())
    names = [name for name in DIFFERENTIABLE if name in inputs]

    def attend(*tensors):
        return chunk_kda(**inputs | dict(zip(names, tensors, strict=True)))

    assert torch.autograd.gradcheck(attend, [inputs[name].requires_grad_() for name in names], fast_mode=True)


def test_a_traced_backward_pass_gives_the_same_gradients():
    inputs = replace(GROUPED, lengths=(5, 5), dtype=torch.float32).inputs()
    leaves = {name: inputs[name].clone().requires_grad_() for name in DIFFERENTIABLE}
    weights = random_weights(inputs)
    results = torch.compile(chunk_kda, backend="aot_eager", fullgraph=True)(**inputs | leaves)
    found = torch.autograd.grad(results, list(leaves.values()), weights)
    for each, expected in zip(found, gradients(inputs, weights).values(), strict=True):
        torch.testing.assert_close(each, expected)


@on(*EMULATORS, GPUS[0])
@pytest.mark.parametrize("gate", ["softplus", "bounded"])
def test_gradients_of_the_gate_alone(backend, gate):
    inputs = Case("gate", (150, 150), value_heads=3, key_width=20, dtype=torch.float32, gate=gate).inputs()

    def gate_gradients(backend, inputs):
        leaves = [inputs[name].detach().to(backend.device).requires_grad_() for name in ("g", "A_log", "dt_bias")]
        gates = backend.run(fused_kda_gate, *leaves, inputs["lower_bound"])
        return torch.autograd.grad(gates, leaves, leaves[0].detach().flip(1) + 1)

    for found, expected in zip(
        gate_gradients(backend, inputs), gate_gradients(REFERENCE, in_float64(inputs)), strict=True
    ):
        assert relative_error(found.cpu(), expected) <= 1e-4


@bounded_kernels
def test_gates_at_the_safe_bound(backend):
    """Nearly all of dg cancels, and the factors of a block of 16 span 2^108."""
    inputs = replace(TUNED, lengths=(64, 1)).inputs()
    inputs |= {"dt_bias": torch.full_like(inputs["dt_bias"], 5), "A_log": torch.zeros(1), "g": inputs["g"] / 4}
    check(backend, inputs)


@bounded_kernels
def test_slow_gates_carry_gradients_across_chunks(backend):
    inputs = replace(TUNED, lengths=(200, 0)).inputs()
    inputs["dt_bias"].fill_(-9)
    d_output, d_state = random_weights(inputs)
    check(backend, inputs, [torch.zeros_like(d_output), d_state], set(DIFFERENTIABLE) - {"q"})


def repeated_keys(seed, logit):
    inputs = replace(TUNED, lengths=(130, 0)).inputs(seed)
    inputs |= dict.fromkeys("qk", inputs["k"][:, :1].repeat(1, 130, 1, 1))
    inputs |= {"g": torch.full_like(inputs["g"], -12), "beta": torch.full_like(inputs["beta"], logit)}
    return inputs | {name: torch.zeros_like(inputs[name]) for name in ("A_log", "dt_bias")}


@bounded_kernels
def test_repeated_keys(backend):
    check(backend, repeated_keys(0, 8))


@bounded_kernels
def test_repeated_keys_whose_solver_rounds_badly(backend):
    """Its entries all round alike. The errors of A_log's terms are alike too, and so add up."""
    inputs = repeated_keys(1, 3)
    weights = random_weights(inputs)
    found = check(backend, inputs, weights, set(DIFFERENTIABLE) - {"A_log"})
    assert rate_error(inputs, found, gradients(*in_float64((inputs, weights)))) <= 0.05


@pytest.mark.parametrize(
    ("backend", "split"), [parameter(HOPPER, False), parameter(GPUS[0], False), parameter(GPUS[0], True)]
)
def test_a_repeated_key_with_a_beta_near_two(backend, split):
    """Without the solver's remainder, the errors in the state's gradient would grow from chunk to chunk."""
    inputs = replace(TUNED, lengths=(600 if split else 256, 0)).inputs() | {"split_sequences": split}
    inputs |= {
        "k": inputs["k"][:, :1].expand_as(inputs["k"]).clone(),
        "beta": torch.full_like(inputs["beta"], 3),
        "allow_neg_eigval": True,
    }
    inputs |= {"g": torch.full_like(inputs["g"], -12)} | {
        name: torch.zeros_like(inputs[name]) for name in ("A_log", "dt_bias")
    }
    weights = random_weights(inputs)
    found, expected = gradients(inputs, weights, backend), gradients(*in_float64((inputs, weights)))
    errors = {name: relative_error(found[name], expected[name]) for name in found.keys() - {"A_log"}}
    assert errors.pop("beta") <= 0.1
    assert max(errors.values()) <= 0.04, errors


@given_kernels
@pytest.mark.parametrize("gate", [-5.0, -30.0])
def test_strong_decay(backend, gate):
    inputs = replace(GIVEN, lengths=(69, 1)).inputs()
    inputs["g"].fill_(gate)
    if gate == -5:
        check(backend, inputs)
    else:  # What is left of the gates' and the state's gradients is below any rounding.
        found = check(backend, inputs, names=("q", "k", "v", "beta"))
        assert found["g"].abs().max() <= 1e-6


@given_kernels
@pytest.mark.parametrize("huge", [-1000.0, -torch.inf])
def test_slow_gates_beside_huge_ones(backend, huge):
    inputs = replace(GIVEN, gate=0.05).inputs()
    inputs["g"][torch.rand(inputs["g"].shape, generator=torch.Generator().manual_seed(2)) < 0.2] = huge
    check(backend, inputs)


@bounded_kernels
def test_later_tokens_leave_earlier_gradients_alone(backend):
    inputs = replace(TUNED, lengths=(40, 0)).inputs()
    d_output, d_state = random_weights(inputs)
    d_output[:, 21:] = 0
    changed = {name: torch.cat([inputs[name][:, :21], 1 - inputs[name][:, 21:]], 1) for name in ("g", "k", "beta")}
    first, second = (gradients(each, [d_output, d_state * 0], backend) for each in (inputs, inputs | changed))
    for name in first:
        assert torch.equal(first[name], second[name]), name
    assert not any(first[name][:, 21:].any() for name in ("q", "k", "v", "g", "beta"))


@bounded_kernels
@pytest.mark.parametrize("boundaries", [[0, 0, 5, 5], [2, 9, 9, 30], [0, 0, 0, 0]])
def test_empty_sequences_and_padding(backend, boundaries):
    inputs = replace(TUNED, lengths=(40, 0, 0)).inputs() | {"cu_seqlens": torch.tensor(boundaries, dtype=torch.int32)}
    for name in ("q", "k", "v", "g", "beta"):
        inputs[name][:, boundaries[-1] :] = 1e4
    weights = random_weights(inputs)
    found = check(backend, inputs, weights)
    for number in range(3):
        if boundaries[number] == boundaries[number + 1]:
            assert torch.equal(found["initial_state"][number], weights[1][number])


@given_kernels
def test_a_packed_sequence_gets_the_bits_that_it_gets_alone(backend):
    inputs = replace(GIVEN, lengths=(3, 70)).inputs()
    d_output, d_state = random_weights(inputs)
    alone = inputs | {name: inputs[name][:, 3:] for name in ("q", "k", "v", "g", "beta")}
    alone |= {"cu_seqlens": torch.tensor([0, 0, 70], dtype=torch.int32)}
    together = gradients(inputs, [strided(d_output), d_state], backend)
    for name, found in gradients(alone, [d_output[:, 3:], d_state], backend).items():
        pair = (found[1], together[name][1]) if name == "initial_state" else (found, together[name][:, 3:])
        assert torch.equal(*map(bits, pair)), name


@given_kernels
def test_a_loss_on_the_final_state_alone(backend):
    inputs = GIVEN.inputs()
    check(backend, inputs, [None, random_weights(inputs)[1]])


@on(GPUS[0])
@pytest.mark.gpu_memory(56)
def test_offsets_past_32_bits(backend):
    """The last sequence in tensors of more than 2^31 elements gets the bits that it gets alone."""
    case, before = replace(TUNED, lengths=(128,), heads=64, value_heads=64, value_width=32, state=False), 2**18
    short = backend.place(case.inputs())
    long = short | {name: pad(short[name], (0, 0, 0, 0, before, 0)) for name in "qkvg"}
    long["beta"] = pad(short["beta"], (0, 0, before, 0))
    long["cu_seqlens"] = torch.tensor([0, before, before + 128], dtype=torch.int32, device="cuda")

    def last_gradient(inputs):
        with backend.selected():
            output, _ = chunk_kda(**inputs | {"g": inputs["g"].requires_grad_()})
        return torch.autograd.grad(output, inputs["g"], inputs["v"])[0][:, -128:].clone()

    expected = last_gradient(short)
    assert expected.any()
    assert torch.equal(last_gradient(long), expected)
