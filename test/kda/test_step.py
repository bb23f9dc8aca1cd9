"""The decoding step is one launch, however it is called, and does what its three ops do."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, Backend, assert_close, misaligned, on, over, rearranged
from test.kda.step_cases import assert_step, check, cloned, draw_step, states_of
from test.launches import watch_launches
from trilith import kda

RAW = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
TOKENS = "q", "k", "v", "g", "beta", "norm_gate"


@dataclass(frozen=True)
class Step:
    name: str
    options: dict
    dtype: torch.dtype = torch.float16
    tier: str = "single"
    sliced: bool = False  # whether the tokens are slices of one projection

    def __str__(self):
        return self.name


SIGMOID = {"norm_activation": "sigmoid"}
LAYER = {"heads": (32, 32), "widths": (128, 128), "batch": 64}
STEPS = [
    Step("fla-gdn", dict(head_gate=True, heads=(1, 2), widths=(96, 192), state_v_first=True, bias=True)),
    Step("pools", dict(convolution="joined", heads=(2, 4), widths=(24, 40), slots=[4, -1, 0]), sliced=True),
    Step("bounded", dict(lower_bound=-5.0, allow_neg_eigval=True, **SIGMOID, slots=[3, 1, 7], null_slot=1)),
    Step("no-convolution", dict(convolution=None, norm="plain", state_dtype=torch.bfloat16), torch.bfloat16),
    Step("no-norm", dict(norm=None, heads=(3, 3), widths=(5, 7), taps=3, state_v_first=True), torch.float32),
    Step("wide", dict(convolution="joined", heads=(1, 1), widths=(200, 136), batch=1, head_gate=True)),
    Step("fla-layer", LAYER | SIGMOID | {"state_v_first": True}, torch.bfloat16, "full"),
    Step("kimi", LAYER | SIGMOID | {"convolution": "joined"}, torch.bfloat16, "full"),
    Step("qwen", LAYER | dict(convolution="joined", heads=(16, 32), head_gate=True), torch.bfloat16, "full", True),
]


@pytest.fixture
def launches(monkeypatch):
    """Of every program that runs."""
    found = []
    watch_launches(monkeypatch, lambda _, kernels: found.extend(kernels))
    return found


def from_one_projection(**given):
    slices = torch.cat([given[name] for name in TOKENS], 2).split([given[name].shape[2] for name in TOKENS], 2)
    return kda.decode_step(**given | dict(zip(TOKENS, slices, strict=True)))


@over(STEPS)
def test_one_launch_does_the_whole_step(backend, case, launches):
    check(backend, draw_step(dtype=case.dtype, **case.options), from_one_projection if case.sliced else kda.decode_step)
    assert len(launches) == (backend != REFERENCE)


def three_calls(q, k, v, g, beta, state, conv_weight, conv_state, A_log, dt_bias, norm_weight, norm_gate, **pool):
    """As a model writes it. With one convolution, q holds all the channels."""
    (heads, width), slots = state.shape[1:3], pool.get("state_indices")
    options = {"activation": "silu", "conv_state_indices": slots}
    if isinstance(conv_state, torch.Tensor):
        q, k, v = kda.causal_conv1d_update(q, conv_state, None, conv_weight, **options)[0].chunk(3, -1)
    else:
        parts = zip((q, k, v), conv_state, conv_weight, strict=True)
        q, k, v = (kda.causal_conv1d_update(x[:, 0], cache, None, taps, **options)[0] for x, cache, taps in parts)
    q, k, v, g = (each.view(-1, 1, heads, width) for each in (q, k, v, g))
    states = {"initial_state": state, "output_final_state": True, "ssm_state_indices": slots}
    o, final = kda.fused_recurrent_kda(q, k, v, g, beta, A_log, dt_bias, **RAW, **states)
    y = kda.rms_norm_gated(o.view(-1, width), norm_gate.view(-1, width), norm_weight)
    return y.view(-1, 1, heads * width), final


def test_the_reference_is_the_three_ops():
    given = draw_step(dtype=torch.float64, state_dtype=torch.float64)
    apart = cloned(given)
    output, apart["state"] = three_calls(**apart)
    torch.testing.assert_close([kda.decode_step(**given), states_of(given)], [output, states_of(apart)])


def test_without_a_convolution_the_activation_remains():
    given = draw_step(convolution=None)
    activated = cloned(given) | {name: functional.silu(given[name]) for name in "qkv"}
    assert torch.equal(kda.decode_step(**given), kda.decode_step(**activated, activation=None))


@pytest.mark.parametrize(
    ("backend", "convolution", "slots"),
    [
        pytest.param(EMULATORS[0], "joined", [4, -1, 0], marks=pytest.mark.slow),
        pytest.param(EMULATORS[3], "separate", None, marks=pytest.mark.slow),
        pytest.param(GPUS[0], "joined", [4, -1, 0], marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_three_calls_compile_to_one_launch(backend, convolution, slots):
    before = draw_step(convolution, slots=slots)
    after = backend.place(cloned(before))
    joined = {"q": torch.cat([after[name] for name in "qkv"], 2)} if convolution == "joined" else {}
    tensors, tree = torch.utils._pytree.tree_flatten(after | joined)
    program = trilith.compile(lambda *given: three_calls(**tree.unflatten(given)), *tensors, target=backend.target)
    assert len(program.launches(*tensors)) == 1
    output, after["state"] = program(*tensors)
    assert_step(output, after, before)


@on(Backend("emulator", "sm_80"), GPUS[0])
def test_torch_compile_keeps_the_one_launch(backend, launches):
    torch.compiler.reset()
    compiled = torch.compile(
        kda.decode_step, backend="aot_eager" if backend.device == "cpu" else "inductor", fullgraph=True
    )
    check(backend, draw_step(), compiled)
    assert len(launches) == 1


@pytest.mark.gpu
def test_a_cuda_graph_replays_steps():
    given = draw_step(device="cuda", slots=[4, -1, 0])
    eager, graph = cloned(given), torch.cuda.CUDAGraph()
    expected = [kda.decode_step(**eager) for _ in range(3)]
    with torch.cuda.graph(graph):
        output = kda.decode_step(**given)
    for each in expected:
        graph.replay()
        assert torch.equal(output, each)
    assert all(map(torch.equal, states_of(given), states_of(eager)))


@on(REFERENCE, Backend("emulator", "sm_80"), GPUS[0])
def test_states_may_start_anywhere_and_only_indices_name_a_null_slot(backend):
    """All the calls have one signature."""
    before = draw_step(null_slot=0)
    for layout in (torch.clone, misaligned, misaligned, torch.clone):
        after = backend.place(cloned(before))
        after |= {name: rearranged(layout, after[name]) for name in ("state", "conv_state")}
        with backend.selected():
            output = kda.decode_step(**after)
        assert_step(output, after, before | {"null_slot": -1})


@on(REFERENCE, Backend("emulator", "sm_80"))
def test_one_tensor_cannot_be_two_states(backend):
    given = draw_step()
    with backend.selected(), pytest.raises(ValueError, match="conv_state_q: found memory that conv_state_k shares"):
        kda.decode_step(**given | {"conv_state": [given["conv_state"][0]] * 3})


@on(REFERENCE, Backend("emulator", "sm_80"))
def test_an_empty_batch_leaves_the_pools_alone(backend):
    given = draw_step(batch=0, slots=[])
    before = cloned(given)
    assert backend.run(kda.decode_step, **given).shape == (0, 1, 64)
    assert_close(given["state"], before["state"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {name: x[name].repeat(1, 2, 1) for name in TOKENS}, "q: found query length 2, expected 1"),
        (lambda x: {"g": x["g"][..., :5], "dt_bias": None}, "g: found 5 channels, expected 64 for KDA, or 2 for"),
        (
            lambda x: {"q": x["q"][..., :40], "k": x["k"][..., :40], "conv_weight": None, "conv_state": None},
            "q: found 40",
        ),
        (lambda x: {"state": x["state"][:2]}, "state: found 2 states, expected 3, one for each sequence"),
        (lambda x: {"conv_state": x["conv_state"][:2]}, "conv_state: found 2 items, expected three"),
        (lambda x: {"conv_state": [each[..., :2] for each in x["conv_state"]]}, "conv_state_q: found state length 2"),
        (lambda x: {"norm_weight": x["norm_weight"][:8]}, "norm_weight: found value width 8, expected 32"),
        (lambda x: {"conv_weight": x["conv_weight"][0]}, "conv_state: found tuple, expected a tensor"),
    ],
)
def test_errors_name_the_argument(change, message):
    given = draw_step()
    with pytest.raises((ValueError, TypeError), match=message):
        kda.decode_step(**given | change(given))
