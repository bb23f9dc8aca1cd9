"""Wrong calls of the KDA ops, and how the ops fit into PyTorch and FLA."""

import re

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, on
from test.kda.cases import Case
from test.torch.public_calls import CALLS, step, trainable
from trilith._cli.fill_cache import calls_of
from trilith._cli.shapes import read_shapes
from trilith.kda import chunk_kda, fused_kda_gate, fused_recurrent_kda

CASE = Case("raw", (5, 5), heads=2, value_heads=4, key_width=8, value_width=6, gate="bounded", fused=True)


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def indices(*rows):
    return torch.tensor(rows)


SHARED_FAULTS = [
    ({"dt_bias": zeros(4)}, ValueError, "dt_bias: found shape [4], expected [32]"),
    ({"A_log": zeros(2)}, ValueError, "A_log: found value head count 2"),
    ({"A_log": zeros(1, 1, 4, 2)}, ValueError, "A_log: found value head count 8"),
    ({"A_log": None, "lower_bound": None}, ValueError, "A_log: found None"),
    ({"lower_bound": 1.0}, ValueError, "lower_bound: found 1.0, expected a negative number"),
    ({"g": zeros(2, 5, 2, 8)}, ValueError, "g: found value head count 2"),
    ({"beta": zeros(2, 5, 4, 6)}, ValueError, "beta: found shape [2, 5, 4, 6]"),
    ({"k": zeros(2, 5, 2, 8, dtype=torch.float32)}, TypeError, "k: found torch.float32"),
    (dict.fromkeys("qk", zeros(2, 5, 3, 8)), ValueError, "v: found 4 heads, expected a multiple of the 3 heads of q"),
    (dict.fromkeys("qkg", zeros(2, 5, 4, 257)), ValueError, "q: found key width 257, expected at most 256"),
    ({"state_v_first": True}, ValueError, "expected [sequences, heads, V, K], which is [2, 4, 6, 8]"),
    ({"initial_state": torch.zeros(3, 4, 8, 6)}, ValueError, "initial_state: found shape [3, 4, 8, 6]"),
    ({"initial_state": zeros(2, 4, 8, 6)}, TypeError, "initial_state: found torch.float16, expected torch.float32"),
    ({"cu_seqlens": indices(0, 2, 5)}, ValueError, "q: found batch 2, expected 1"),
    ({"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False}, ValueError, "allow_neg_eigval doubles"),
    ({"state_v_first": True, "transpose_state_layout": False}, ValueError, "transpose_state_layout: found False"),
    ({"use_gate_in_kernel": 1}, TypeError, "use_gate_in_kernel: found int"),
    ({"head_first": False}, TypeError, "head_first"),
]
CHUNK_FAULTS = [
    ({"safe_gate": True, "lower_bound": -6.0}, ValueError, "lower_bound: found -6.0, expected a number from -5 to 0"),
    ({"safe_gate": True, "lower_bound": None}, ValueError, "since safe_gate is set"),
    ({"chunk_size": 48}, ValueError, "chunk_size: found 48"),
    ({"cp_context": object()}, NotImplementedError, "cp_context"),
]
POOL_FAULTS = [
    ({"ssm_state_indices": indices(0, 1, 2)}, ValueError, "ssm_state_indices: found 3 entries, expected 2"),
    ({"ssm_state_indices": indices([[0]])}, ValueError, "ssm_state_indices: found shape [1, 1, 1]"),
    ({"ssm_state_indices": zeros(2)}, TypeError, "ssm_state_indices: found torch.float16"),
    ({"ssm_state_indices": indices(0, 1), "initial_state": None}, TypeError, "initial_state: found NoneType"),
    ({"num_accepted_tokens": indices(1, 1)}, ValueError, "ssm_state_indices: found None"),
    ({"ssm_state_indices": indices(0, 1), "num_accepted_tokens": indices(1, 1)}, ValueError, "draft tokens]"),
]


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [(chunk_kda, *fault) for fault in SHARED_FAULTS + CHUNK_FAULTS]
    + [(fused_recurrent_kda, *fault) for fault in SHARED_FAULTS + POOL_FAULTS],
)
def test_a_wrong_call_names_its_fault(op, changes, error, message):
    with trilith.emulate("sm_90a"), pytest.raises(error, match=re.escape(message)):
        op(**CASE.inputs() | changes)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (chunk_kda, {"cu_seqlens": indices(0, 6, 5)}, "cu_seqlens: found [0, 6, 5]"),
        (chunk_kda, {"g": torch.ones(1, 5, 1, 32)}, "g: found 1.0, expected log decays of 0 or less"),
        (chunk_kda, {"g": torch.full((1, 5, 1, 32), -6.0), "safe_gate": True}, "g: found -6.0"),
        (fused_recurrent_kda, {"ssm_state_indices": indices(0, 2)}, "slots below the pool's size 2"),
        (fused_recurrent_kda, {"ssm_state_indices": indices(1, 1)}, "slot 1 in two sequences"),
        (
            fused_recurrent_kda,
            {"ssm_state_indices": indices([0], [1]), "num_accepted_tokens": indices(1, 2)},
            "num_accepted_tokens: found [1, 2]",
        ),
    ],
)
def test_values_are_checked_on_request(op, changes, message, monkeypatch):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    inputs = Case("given", (2, 3), packed=True).inputs()
    op(**inputs)
    with pytest.raises(ValueError, match=re.escape(message)):
        op(**inputs | changes)


def test_tokens_need_a_sequence():
    with pytest.raises(ValueError, match="cu_seqlens: found one boundary"):
        chunk_kda(**Case("given", state=False).inputs(), cu_seqlens=indices(0))


@pytest.mark.parametrize(
    "pool",
    [torch.zeros(1, 4, 8, 6).expand(2, -1, -1, -1), torch.zeros(288).unfold(0, 192, 96).view(2, 4, 8, 6)],
    ids=["expanded", "overlapping"],
)
def test_a_pool_whose_slots_share_memory_is_refused(pool):
    inputs = CASE.inputs() | {"initial_state": pool, "ssm_state_indices": indices(0, 1)}
    with trilith.emulate("sm_80"), pytest.raises(ValueError, match=r"initial_state: .* updated in place"):
        fused_recurrent_kda(**inputs)


def test_the_gates_parameters_have_no_effect_on_a_given_gate():
    inputs = Case("given", (4,)).inputs()
    found, _ = chunk_kda(**inputs, A_log=torch.ones(1), dt_bias=torch.ones(32), lower_bound=-1.0)
    assert torch.equal(found, chunk_kda(**inputs)[0])


def test_the_old_name_of_the_state_layout():
    inputs = CASE.inputs() | {"initial_state": None}
    assert torch.equal(chunk_kda(**inputs, transpose_state_layout=True)[1], chunk_kda(**inputs)[1].mT)


@on(EMULATORS[1], GPUS[0])
def test_torch_compile_takes_packed_sequences_whole(backend):
    compiled = torch.compile(fused_recurrent_kda, backend="aot_eager", fullgraph=True)
    for lengths in ((2, 3), (4, 0, 5)):
        inputs = Case("packed", lengths, packed=True, gate="softplus", fused=True).inputs()
        assert all(map(torch.equal, backend.run(compiled, **inputs), backend.run(fused_recurrent_kda, **inputs)))


def reshaped(arguments, rates, biases):
    return arguments | {"A_log": arguments["A_log"].view(rates), "dt_bias": arguments["dt_bias"].view(biases)}


def gate_of(g, A_log, dt_bias, **_):
    return fused_kda_gate(g, A_log, dt_bias)


def in_a_pool(**arguments):
    pool = arguments.pop("initial_state").clone()
    return fused_recurrent_kda(**arguments, initial_state=pool, ssm_state_indices=indices(1, 0))


@pytest.mark.parametrize("op", [chunk_kda, fused_recurrent_kda, gate_of, in_a_pool])
@pytest.mark.parametrize("shapes", [((1, 1, 4, 1), (4, 8)), ((2, 2), (1, 1, 4, 8))], ids=str)
def test_the_gates_parameters_may_have_any_shape(op, shapes):
    torch.testing.assert_close(op(**reshaped(CASE.inputs(), *shapes)), op(**CASE.inputs()), rtol=0, atol=0)


@on(EMULATORS[1], GPUS[0])
@pytest.mark.parametrize("name", ["chunk_kda", "fused_kda_gate"])
def test_the_gradients_of_the_gates_parameters_have_their_shapes(backend, name):
    call = next(call for call in CALLS if call.name == name)
    flat = backend.place(call.arguments(1, 19))
    with backend.selected():
        expected = step(call, call.function, trainable(flat))
        found = step(call, call.function, trainable(reshaped(flat, (1, 1, 2, 1), (2, 16))))
    assert all(torch.equal(ours.flatten(), theirs.flatten()) for ours, theirs in zip(found, expected, strict=True))
    assert [each.shape for each in found].count((1, 1, 2, 1)) == 2  # the argument and its gradient


def test_one_head_may_have_a_scalar_rate():
    g, rate = torch.randn(1, 3, 1, 4), torch.tensor(0.5)
    torch.testing.assert_close(fused_kda_gate(g, rate), -rate.exp() * torch.nn.functional.softplus(g))


@pytest.mark.slow
@pytest.mark.parametrize("kept", [False, True], ids=["arguments", "weights"])
def test_a_program_takes_the_gates_parameters_in_any_shape(kept):
    g, rates, biases = torch.randn(1, 3, 2, 16).half(), torch.rand(1, 1, 2, 1), torch.randn(2, 16)
    function, inputs = (
        (lambda g: fused_kda_gate(g, rates, biases), [g]) if kept else (fused_kda_gate, [g, rates, biases])
    )
    program = trilith.compile(function, *inputs, target="sm_80")
    rates.add_(1)
    torch.testing.assert_close(program(*inputs), fused_kda_gate(g, rates, biases))


def test_a_shapes_file_takes_the_gates_parameters_in_any_shape():
    lines = ["version = 1", "[[kda.fused_kda_gate]]", "backward = true", 'g = "float16[1, 3, 2, 16]"']
    lines += ['A_log = "float32[1, 1, 2, 1]"', 'dt_bias = "float32[2, 16]"']
    (entry,) = read_shapes("\n".join(lines).encode())
    found = [(operator.name, fields["A_log"].shape) for operator, fields in calls_of(entry, "sm_80")]
    assert found == [("kda_gate", (2,)), ("kda_gate_backward", (2,))]
