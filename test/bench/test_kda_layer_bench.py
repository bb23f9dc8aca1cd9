"""The checks that stand before the timings of the gated norm and of whole layers."""

import sys
from types import SimpleNamespace

import pytest
from torch.utils._pytree import tree_map

from bench import precompile
from bench.cases import kda_layers, kda_norm
from bench.jobs import prepare
from trilith import kda

SIZES = {"hidden_size": 64, "num_heads": 2, "head_dim": 32}


@pytest.mark.parametrize(
    "case",
    [
        kda_norm.norm_case(5, 2, backward=False),
        kda_norm.norm_case(5, 2, backward=True),
        kda_layers.layer_case("kda", "KimiDeltaAttention", 20, **SIZES),
        kda_layers.layer_case("gdn", "GatedDeltaNet", 20, **SIZES),
    ],
    ids=lambda case: case.name,
)
def test_every_contender_is_judged(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.modules.norm.fused_norm_gate", kda)
    monkeypatch.setitem(sys.modules, "fla.layers", kda)
    monkeypatch.setattr(kda_layers, "JUDGED_TOKENS", 12)
    for contender in case.contenders:
        run, check = prepare(case, contender, "cpu")
        assert all(error.passes for error in check(run()).values())
        wrong = check(tree_map(lambda each: each * 1.1, run()))
        assert not any(error.passes for name, error in wrong.items() if name not in ("dweights", "dgate"))


@pytest.mark.parametrize(("name", "check"), [("dt_bias", "dgate"), ("g_proj.1.bias", "dweights")])
def test_one_wrong_gradient_of_a_parameter_is_seen(name, check, monkeypatch):
    def wrong_layer(**sizes):
        layer = kda.KimiDeltaAttention(**sizes)
        layer.get_parameter(name).register_hook(lambda gradient: gradient * 1.2)
        return layer

    monkeypatch.setitem(sys.modules, "fla.layers", SimpleNamespace(KimiDeltaAttention=wrong_layer))
    monkeypatch.setattr(kda_layers, "JUDGED_TOKENS", 12)
    case = kda_layers.layer_case("kda", "KimiDeltaAttention", 20, **SIZES)
    run, judge = prepare(case, case.contenders[1], "cpu")
    assert [each for each, error in judge(run()).items() if not error.passes] == [check]


def test_a_layers_programs_are_compiled_ahead():
    """The convolution, the op and the norm, each way."""
    case = kda_layers.layer_case("kda", "KimiDeltaAttention", 20, **SIZES)
    assert len(precompile.first_uses([(case, case.contenders[0])], "sm_90a")) == 6
