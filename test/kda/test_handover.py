"""The scan in one launch with the stage that prepares its chunks."""

from functools import partial

import pytest
import torch

from test.backends import Backend, bits, on, parameter
from test.kda.cases import Case, check, chunked
from test.kda.test_prefill import Served, serve
from test.launches import watch_launches
from test.lowering.headline import KDA_FLAGS, compile_calls
from test.lowering.machine_faults import faults_of, needs_ptxas
from trilith._runtime.overrides import overriding

BF16 = torch.bfloat16
EMULATOR, GPU = Backend("emulator", "sm_90a"), Backend("gpu", "sm_90a")
HEADLINE = {"gate": "bounded", "dtype": BF16, "key_width": 128, "value_width": 128, "fused": True}
SMALL = {"dtype": BF16, "key_width": 64, "value_width": 64, "gate": "bounded"}
WHOLE = (("split_sequences", False),)
CASES = [
    Case("batch", (70, 70), heads=2, value_heads=2, **HEADLINE),
    Case("packed", (70, 0, 64, 3), packed=True, value_heads=4, dtype=BF16, key_width=64, value_width=160),
    Case("gated-delta-rule", (129,), value_heads=3, head_gate=True, dtype=BF16, gate="softplus"),
]
LARGE = [
    Case("one-sequence", (8192,), heads=64, value_heads=64, **HEADLINE),
    Case("ragged", (3000, 1, 0, 700, 4491), packed=True, heads=12, value_heads=12, options=WHOLE, **HEADLINE),
    Case("softplus", (1024,) * 8, heads=48, value_heads=48, **HEADLINE | {"gate": "softplus"}),
]


def beside(scans):
    return overriding({"kda.for_prepare": {"scans_beside": scans}})


def assert_same_bits(call, scans, monkeypatch, name="kda_prepare__kda_scan"):
    with beside(0):
        apart, launched = call(), []
    watch_launches(monkeypatch, lambda _, names: launched.extend(names))
    with beside(scans):
        together = call()
    assert name in launched
    assert "kda_prepare" not in launched
    assert all(one is other or torch.equal(bits(one), bits(other)) for one, other in zip(apart, together, strict=True))


@pytest.mark.parametrize(("backend", "case"), [parameter(each, case) for case in CASES for each in (EMULATOR, GPU)])
def test_one_launch_gives_the_bits_of_two(backend, case, monkeypatch):
    assert_same_bits(partial(check, backend, chunked, case.inputs()), 2, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_one_launch_gives_the_bits_of_two_on_a_full_chip(case, monkeypatch):
    assert_same_bits(partial(GPU.run, chunked, **case.inputs()), 32, monkeypatch)


@on(EMULATOR, GPU)
def test_the_backward_pass_keeps_the_tiles_for_its_second_scan(backend, monkeypatch):
    def gradients():
        inputs = backend.place(Case("training", (70,), **SMALL).inputs())
        leaves = [inputs[name].requires_grad_() for name in ("q", "k", "v", "g", "beta", "initial_state")]
        with backend.selected():
            output, state = chunked(**inputs)
            return torch.autograd.grad(output.float().square().sum() + state.sum(), leaves)

    assert_same_bits(gradients, 1, monkeypatch)


@on(EMULATOR, GPU)
def test_a_prefill_takes_its_snapshot_in_the_same_launch(backend, monkeypatch):
    case = Served("pool", (130, 20, 5), packed=True, slots=(3, -1, 1), offsets=(64, 0, -1), targets=(0, 2, 4), **SMALL)
    assert_same_bits(partial(serve, backend, case.inputs()), 1, monkeypatch, "kda_prepare__kda_prefill_scan")


@on(EMULATOR, GPU)
@pytest.mark.parametrize("bounds", [(130, 137, 0, 137, 137), (0, 10**6, -5, 70, 3)])
def test_no_boundaries_make_a_scan_wait_for_ever(backend, bounds, monkeypatch):
    """Such sequences overlap, so their results race."""
    monkeypatch.setattr("trilith._emulator.handovers.Handovers.access", lambda *_: None)
    monkeypatch.setattr("trilith.dialect.kda.base.Sequences.check_boundaries", lambda _: None)
    inputs = CASES[1].inputs() | {"cu_seqlens": torch.tensor(bounds, dtype=torch.int32)}
    with beside(2):
        output, _ = backend.run(chunked, **inputs)
    assert output.cpu().shape == inputs["v"].shape


@pytest.mark.slow
@needs_ptxas
def test_the_machine_code_has_no_fault_but_a_few_spilled_scalars():
    def work(empty):
        tokens = {name: empty(1, 8192, 64, 128) for name in "qkvg"}
        parameters = {"A_log": empty(64, dtype=torch.float32), "dt_bias": empty(64 * 128, dtype=torch.float32)}
        chunked(**tokens, beta=empty(1, 8192, 64), **parameters, **KDA_FLAGS)

    with beside(32):
        faults = faults_of(compile_calls(work, "sm_90a")[-1])
    assert faults.pop("kda_prepare__kda_scan: spills in a main loop", 0) <= 6  # among a chunk's 3,900 instructions
    assert faults == {}
