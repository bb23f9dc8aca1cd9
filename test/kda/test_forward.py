"""chunk_kda against the recurrence in float64."""

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, Backend, on, over
from test.kda.cases import Case, check
from trilith._torch.accuracy import relative_error
from trilith.kda import chunk_kda, fused_kda_gate, fused_recurrent_kda

BF16, F32 = torch.bfloat16, torch.float32
WIDE = {"key_width": 128, "value_width": 128}
RAW = {"fused": True, "v_first": True}
SPLIT = (("split_sequences", True),)

CASES = [
    Case("kimi-k3", (130,), gate="bounded", dtype=BF16, **WIDE, **RAW),
    Case("kimi-linear", (5, 0, 70), packed=True, value_heads=2, gate="softplus", key_width=64, **RAW),
    Case("split", (0, 600, 5), packed=True, gate=0.01, options=SPLIT, tier="single"),
    Case("odd-widths", (65, 65), key_width=60, value_width=100, state=False, tier="single"),
    Case("widest", (20,), key_width=256, value_width=16, gate="softplus", fused=True, tier="single"),
    Case("float32", (66,), key_width=20, value_width=7, dtype=F32, gate="softplus", fused=True, tier="single"),
    Case("safe-given", gate=5.0, dtype=BF16, options=(("safe_gate", True), ("scale", 1.5)), tier="single"),
    Case("doubled-beta", gate="bounded", fused=True, options=(("allow_neg_eigval", True),), tier="single"),
    Case("many-heads", (200,), heads=32, value_heads=64, gate="softplus", dtype=BF16, **WIDE, **RAW, tier="full"),
    Case("long-split", (4100, 4100), gate=0.002, dtype=BF16, **WIDE, tier="full"),
]


@over(CASES)
def test_chunks_follow_the_recurrence(backend, case):
    check(backend, chunk_kda, case.inputs())


@pytest.mark.slow
def test_two_warpgroups_share_a_head():
    case = Case("many-heads", (3,), value_heads=64, value_width=128, dtype=BF16, state=False)
    check(Backend("emulator", "sm_90a"), chunk_kda, case.inputs() | {"output_final_state": False})


@pytest.mark.slow
def test_the_largest_state_fits_the_smallest_target():
    case = Case("widest", (2,), packed=True, key_width=256, value_width=4, dtype=F32, gate="softplus", fused=True)
    check(Backend("emulator", "sm_75"), chunk_kda, case.inputs())


@pytest.mark.parametrize("op", [chunk_kda, fused_recurrent_kda])
def test_the_reference_gives_a_result_worked_out_by_hand(op):
    def tokens(*rows):
        return torch.tensor(rows, dtype=torch.float64)[None, :, None]

    q, k = tokens([1, 0], [1, 1], [0, 2]), tokens([1, 0], [0.6, 0.8], [0, 1])
    v, g = tokens([1, 2], [3, -1], [0, 4]), tokens([0.5, 1], [0.5, 0.25], [1, 0.5]).log()
    start = torch.tensor([[[[1.0, 2], [3, 4]]]], dtype=torch.float64)
    output, state = op(q, k, v, g, tokens(1, 0.5, 0.25), scale=1.0, initial_state=start, output_final_state=True)
    torch.testing.assert_close(output, tokens([1, 2], [2.72, 0.32], [1.1925, 2.03]))
    torch.testing.assert_close(state, start.new_tensor([[[[1.13, 0.28], [0.59625, 1.015]]]]))


@pytest.mark.parametrize("lower_bound", [None, -3.0])
@on(REFERENCE, *EMULATORS[::3], GPUS[0])
def test_the_gate_alone_is_accurate_in_every_element(backend, lower_bound):
    """Slow decays matter the most, and a measure over the whole tensor would not see them."""
    g, rates, bias = torch.linspace(-25, 25, 600).view(1, 15, 2, 20), torch.tensor([0.0, -1.0]), torch.rand(40)
    x, rate = g.double() + bias.view(2, 20), rates.double().exp()[:, None]
    expected = -rate * x.exp().log1p() if lower_bound is None else lower_bound / (1 + (-rate * x).exp())
    found = backend.run(fused_kda_gate, g, rates, bias, lower_bound)
    torch.testing.assert_close(found.cpu(), expected.float(), rtol=1e-5, atol=0)


@pytest.mark.slow
def test_a_separate_gate_is_fused_and_one_program_serves_every_length():
    def attend(q, k, v, g, beta, A_log):
        return chunk_kda(q, k, v, fused_kda_gate(g, A_log), beta)[0]

    def arguments(*lengths):
        inputs = Case("raw", lengths, gate="softplus").inputs()
        return [inputs[name] for name in ("q", "k", "v", "g", "beta", "A_log")]

    program = trilith.compile(attend, *arguments(8), target="sm_90a")
    given = arguments(67, 67)
    assert [launch.kernel for launch in program.launches(*given)] == ["kda_prepare", "kda_scan", "kda_scan_in_units"]
    assert relative_error(program(*given), attend(*(each.double() for each in given))) < 0.005


@on(EMULATORS[1], GPUS[0])
def test_transforms_that_nothing_fuses_have_kernels_of_their_own(backend):
    source = """
    !x = tensor<?x?x3x20xf16>
    func.func @main(%x: !x, %beta: tensor<?x?x3xf16>) -> (!x, tensor<?x?x3xf32>) {
      %0 = "kda.normalize"(%x) : (!x) -> !x
      %1 = "kda.strength"(%beta) {beta_form = "doubled_sigmoid"} : (tensor<?x?x3xf16>) -> tensor<?x?x3xf32>
      return %0, %1 : !x, tensor<?x?x3xf32>
    }
    """
    x, beta = torch.randn(2, 150, 3, 20).half(), torch.randn(2, 150, 3).half()
    normalized, strengths = backend.run(trilith.compile(source, target=backend.target), x, beta)
    assert relative_error(normalized.cpu(), x.double() / x.double().norm(dim=3, keepdim=True)) < 1e-3
    assert relative_error(strengths.cpu(), 2 * beta.double().sigmoid()) < 1e-5
