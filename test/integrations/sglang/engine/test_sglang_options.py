"""What `--linear-attn-backend trilith` changes and refuses, and that nothing changes without it."""

import argparse
import logging
from types import SimpleNamespace

import pytest
from hybrid_models import save, save_draft
from hybrid_server import OPTIONS, HybridServer
from plain_model import PlainModel
from server import resolved
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.configs.gigachat35 import GigaChat35Config
from sglang.srt.models.dspark import VanillaMarkov
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.dspark_components import dspark_draft, dspark_verify, dspark_worker_v2

from trilith._integrations.sglang import options
from trilith._integrations.sglang.refusals import flag_of

pytestmark = pytest.mark.short


def resolve(folder, **changes):
    save("Qwen3.5", folder)
    return resolving_view(resolved(str(folder), **OPTIONS | changes))


def test_the_flag_leaves_the_prefix_cache_and_overlap_scheduling_on(tmp_path):
    view = resolve(tmp_path)
    assert view.mamba_radix_cache_strategy == "extra_buffer"
    assert not view.disable_radix_cache and not view.disable_overlap_schedule


def test_the_command_line_takes_the_flag_and_all_that_a_refusal_names():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path", "any", options.FLAG, "trilith"]).linear_attn_backend == "trilith"
    fixed = *options._FOR_ALL, *options._FOR_LINEAR_LAYERS, *options._FOR_DSPARK
    assert {flag_of(name) for name, _, _ in fixed} <= set(parser._option_string_actions)


def test_start_up_says_what_it_replaced(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger("sglang.srt.utils.log_utils"), "info", lines.append)
    HybridServer("Qwen3.5", tmp_path, **save_draft(tmp_path / "draft", head="rnn"))
    assert [line.split(" in ")[0] for line in lines if "trilith" in line] == [
        "trilith replaces DSpark's drafting with RNNHead, its scheduling and verification.",
        "trilith replaces the prefill, decoding and verification of 2 layers of the gated delta rule.",
        "trilith compiled the linear layers",
        "trilith compiled DSpark's steps",
    ]
    assert not any("Triton" in line for line in lines)


def test_without_the_flag_sglang_keeps_its_own_kernels(tmp_path):
    functions = dspark_draft.draft_markov_block, dspark_verify.accept_draft_tokens
    server = HybridServer("Kimi-Linear", tmp_path, linear_attn_backend="triton", **save_draft(tmp_path / "draft"))
    assert type(server.runner.attn_backend.linear_attn_backend).__name__ == "KDAAttnBackend"
    assert type(server.scheduler.draft_worker).__name__ == "DSparkWorkerV2"
    assert (dspark_draft.draft_markov_block, dspark_verify.accept_draft_tokens) == functions


REFUSED = [
    ({"linear_attn_decode_backend": "triton"}, "--linear-attn-decode-backend: found triton"),
    ({"linear_attn_backend": "triton", "linear_attn_prefill_backend": "trilith"}, "only --linear-attn-backend trilith"),
    ({"enable_linear_replayssm": True}, "--enable-linear-replayssm: found True"),
    ({"enable_unified_memory": True}, "--enable-unified-memory: found True"),
    ({"enable_deterministic_inference": True}, "--enable-deterministic-inference: found True"),
    ({"enable_mis": True}, "--enable-mis: found True"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_options_are_refused_before_any_weight_is_loaded(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        resolve(tmp_path, **changes)


@pytest.mark.parametrize("name", ["SGLANG_DSPARK_OPT_INT8_MARKOV_WALK", "SGLANG_DSPARK_OPT_MARKOV_W2_TP_SHARD"])
def test_other_ways_to_draft_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(ValueError, match=f"{name}: found 1"):
        resolve(tmp_path, **save_draft(tmp_path / "draft"))


def test_a_head_that_changes_its_logits_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(VanillaMarkov, "step_softcap", 30.0)
    with pytest.raises(ValueError, match=r"--linear-attn-backend: found trilith.*VanillaMarkov is not a plain"):
        HybridServer("Qwen3.5", tmp_path, **save_draft(tmp_path / "draft"))


def test_a_head_that_corrects_only_some_logits_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Markov head corrects 40 of its 48 logits"):
        HybridServer("Qwen3", tmp_path, **save_draft(tmp_path / "draft", vocab_size=40))


def test_a_server_that_only_prefills_needs_no_markov_head(tmp_path, monkeypatch):
    monkeypatch.setattr(dspark_worker_v2, "get_disagg", lambda: SimpleNamespace(disaggregation_mode="prefill"))
    server = HybridServer("Qwen3", tmp_path, **save_draft(tmp_path / "draft"))
    assert server.scheduler.draft_worker.draft_model.markov_head is None


def test_a_model_that_registers_its_own_linear_layers_is_checked_too(tmp_path):
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 4}
    linear |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    GigaChat35Config(architectures=["GigaChat35ForCausalLM"], **linear).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="--enable-mis: found True"):
        resolved(str(tmp_path), **OPTIONS, enable_mis=True)


def test_a_model_with_nothing_to_replace_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"--linear-attn-backend: found trilith.*no layer of KDA"):
        resolved(PlainModel().save(tmp_path), linear_attn_backend="trilith")
