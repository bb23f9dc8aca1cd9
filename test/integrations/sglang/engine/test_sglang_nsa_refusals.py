"""What cannot be served stops the start-up, and the message names what to change."""

import argparse
import os

import pytest
import torch
from plain_model import PlainModel
from safetensors.torch import save_file
from server import Server, resolved
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.server_args import ServerArgs

from trilith._integrations.sglang.nsa.refusals import _FIXED_OPTIONS
from trilith.sglang import SparseAttention

OPTIONS = [
    ({"page_size": 1}, "--page-size: found 1, expected a multiple of 8"),
    ({"page_size": 12}, "--page-size: found 12"),
    ({"attention_backend": "torch_native"}, "--attention-backend: found torch_native for prefill"),
    ({"decode_attention_backend": "torch_native"}, "found trilith for prefill and torch_native for decode"),
    ({"enable_hierarchical_cache": True}, "--enable-hierarchical-cache: found True"),
    ({"disaggregation_mode": "decode"}, "--disaggregation-mode: found decode"),
    ({"speculative_algorithm": "NGRAM", "speculative_ngram_max_bfs_breadth": 1}, "--speculative-algorithm: found"),
    ({"cuda_graph_backend_prefill": "full"}, "--cuda-graph-backend-prefill: found full"),
    ({"tp_size": 4}, "--tp-size: found 4, expected a divisor of the 2 key heads"),
    ({"pp_size": 2}, "--pp-size: found 2"),
    ({"quantization": "w8a8_int8"}, "--quantization: found w8a8_int8"),
    ({"json_model_override_args": '{"attnres_block_size": 2}'}, "attnres_block_size in config.json: found 2"),
    ({"json_model_override_args": '{"hidden_act": "powlu"}'}, "hidden_act in config.json: found powlu"),
]


@pytest.mark.parametrize(("options", "message"), OPTIONS, ids=[message for _, message in OPTIONS])
def test_options_are_refused_before_any_weight_is_loaded(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        resolved(PlainModel().save(tmp_path), **options)


def test_every_flag_that_a_refusal_names_is_one_of_sglang():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path", "any", "--attention-backend", "trilith"]).attention_backend == "trilith"
    assert {f"--{name.replace('_', '-')}" for name, _, _ in _FIXED_OPTIONS} <= set(parser._option_string_actions)


def test_other_models_keep_their_options(tmp_path):
    options = resolving_view(resolved(PlainModel(dense_layers=[0, 1]).save(tmp_path), pp_size=2))
    assert (options.attention_backend, options.page_size) == ("torch_native", 1)


STARTS = [
    ({"kv_cache_dtype": "bfloat16"}, {}, "--kv-cache-dtype: found MHATokenToKVPool of torch.bfloat16"),
    ({}, {"SGLANG_USE_HND_KVCACHE": "1"}, "SGLANG_USE_HND_KVCACHE: found the layout hnd"),
    ({"page_size": 4}, {}, "--page-size: found 4, expected a multiple of 8"),
    ({"attention_backend": "torch_native"}, {}, "--attention-backend: found torch_native"),
    ({}, {"TRILITH_DENSE_BACKEND": "trilith"}, "TRILITH_DENSE_BACKEND: found trilith, expected one of .*triton"),
]


@pytest.mark.parametrize(("options", "variables", "message"), STARTS, ids=[message for *_, message in STARTS])
def test_any_model_is_refused_a_pool_or_backend_that_does_not_fit(tmp_path, options, variables, message):
    os.environ.update(variables)
    options = {"attention_backend": "trilith", "page_size": 8} | options
    with pytest.raises(ValueError, match=message):
        Server(PlainModel(dense_layers=[0]).save(tmp_path), **options)


def test_a_checkpoint_with_a_weight_too_many(tmp_path):
    with pytest.raises(ValueError, match=r"the checkpoint has model.layers.0.attn.k_proj.bias, for which"):
        Server(PlainModel().save(tmp_path, qkv_bias=False))


def test_a_checkpoint_with_part_of_a_fused_weight_missing(tmp_path):
    model = PlainModel()
    checkpoint, weights = model.save(tmp_path), model.weights()
    del weights["model.layers.1.attn.v_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks 1 of the model's weights, such as model.layers.1.attn.v_proj.weight"):
        Server(checkpoint)


def test_a_running_server_takes_some_weights_alone(tmp_path):
    model = Server(PlainModel().save(tmp_path)).runner.model
    model.load_weights([("model.norm.weight", torch.full((32,), 3.0))])
    assert model.model.norm.weight.tolist() == [3] * 32


def test_gates_of_another_shape(tmp_path):
    layer = Server(PlainModel().save(tmp_path)).runner.model.model.layers[0].attn.attn
    assert isinstance(layer, SparseAttention)
    with pytest.raises(ValueError, match=r"gates: found shape \[5, 3, 8\], expected \[5, 8, 3\]"):
        layer(torch.ones(5, 128), torch.ones(5, 32), torch.ones(5, 32), None, gates=torch.ones(5, 3, 8))
