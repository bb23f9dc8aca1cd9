"""The checks that stand before the timings of whole models, and their compiling ahead."""

import sys
from types import SimpleNamespace

import pytest
import torch

import trilith
from bench import precompile
from bench.case import Draw
from bench.cases import models
from bench.jobs import prepare
from trilith._integrations.transformers import layer

_TINY = dict(vocab_size=48, hidden_size=64, intermediate_size=32, num_attention_heads=2, num_key_value_heads=2)
_KIMI = dict(linear_num_heads=2, linear_head_dim=16, num_local_experts=8, moe_intermediate_size=16, kv_lora_rank=16)
_QWEN = dict(linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=16, linear_value_head_dim=16)
TINY = [models.KIMI._replace(options=_TINY | _KIMI), models.QWEN._replace(options=_TINY | _QWEN)]

each_model = pytest.mark.parametrize("model", TINY, ids=lambda model: model.type)
each_pass = pytest.mark.parametrize("training", [False, True])


@pytest.fixture(autouse=True)
def _unpatch():
    yield
    trilith.unpatch_transformers()


@each_model
@each_pass
def test_the_check_tells_right_from_wrong(model, training, monkeypatch):
    monkeypatch.setattr(models, "JUDGED_TOKENS", 6)
    monkeypatch.setattr(layer, "may_run_kernels", lambda device: True)
    case = models.model_case(model, 10, training=training)
    trial = prepare(case, case.contenders[0], "cpu")
    seen = trial.run()
    assert all(error.passes for error in trial.check(seen).values())
    seen.outputs[1].mul_(1.05)
    seen.result.mul_(torch.nan)
    if training:
        seen.gradients["input", 2].mul_(1.1)
    failures = [name for name, error in trial.check(seen).items() if not error.passes]
    assert failures == ["result", "layer 1"] + ["gradient 2"] * training
    assert trilith.unpatch_transformers()  # The timing that follows a check is of the patched model.


@each_model
@each_pass
def test_both_contenders_make_their_calls_on_meta_tensors(model, training, monkeypatch):
    def chunk(q, k, v, g, beta, initial_state, output_final_state, **options):
        calls.append(output_final_state)
        return v * 1, q.new_empty(1, 2, 16, 16)

    case, calls = models.model_case(model, 10, training=training), []
    ops = 4 if training and model.type == "qwen3_5" else 3  # It then convolves its keys and its wider values apart.
    assert len(precompile.first_uses([(case, case.contenders[0])], "sm_90a")) == ops * (1 + training)
    monkeypatch.setitem(sys.modules, "fla.ops", SimpleNamespace(**{model.fla_chunk: chunk}))
    prepare(case, case.contenders[1], "meta").run()
    assert calls == [not training]


@pytest.mark.parametrize("model", [models.KIMI, models.QWEN], ids=lambda model: model.type)
def test_the_floor_counts_the_weights_that_a_token_meets(model):
    network, _ = models.build(model, 1, Draw("meta", torch.bfloat16, seed=0))
    weights = network.model.layers.named_parameters()
    count = sum(each.numel() * (8 / 256 if ".experts." in name else 1) for name, each in weights)
    assert count == pytest.approx(model.weights, rel=0.01)
