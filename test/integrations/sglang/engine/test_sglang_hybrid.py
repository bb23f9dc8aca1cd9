"""With `--linear-attn-backend trilith`, a request's logits are those of one pass over its whole sequence."""

from unittest.mock import patch

import pytest
import torch
from hybrid_models import HYBRIDS
from hybrid_server import TRAFFIC, HybridServer, no_compiling
from plain_model import prompt
from recorded_graphs import capture, capture_prefill
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention, _linear_attention_with_output_impl
from sglang.srt.runtime_context import get_schedule

import trilith
from trilith import kda
from trilith._integrations.sglang.linear.warm_up import WarmUp

FAMILIES = ["Kimi-Linear", "Qwen3.5"]


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[pytest.mark.short] * (name in FAMILIES)) for name in HYBRIDS]
)
def test_requests_join_share_prefixes_and_finish(tmp_path, monkeypatch, model):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    server = HybridServer(model, tmp_path)
    assert not get_schedule().disable_overlap_schedule
    server.serve(TRAFFIC)
    assert server.cached().items() >= {"longer": 128, "one past a snapshot": 128}.items()

    # These go on from snapshots after a whole prompt, and after a step of decoding.
    server.serve({0: [(f"after {name}", [*server.tokens(name), 1], 2) for name in ("whole chunk", "crosses")]})
    assert server.cached().items() >= {"after whole chunk": 64, "after crosses": 64}.items()
    server.assert_plain_logits()


@pytest.mark.parametrize("model", ["Kimi-Linear", pytest.param("Qwen3.5", marks=pytest.mark.short)])
def test_states_are_evicted_and_their_slots_used_again(tmp_path, model):
    server = HybridServer(model, tmp_path, max_mamba_cache_size=10, max_running_requests=2)
    server.serve({0: [("early", prompt(66, 0), 2)], 6: [("hit", prompt(66, 0), 2)]})
    server.serve({0: [(str(seed), prompt(65, seed), 1) for seed in range(1, 11)]})
    server.serve({0: [("miss", prompt(66, 0), 2)]})
    assert server.cached() == {"hit": 64}
    server.assert_plain_logits()


SCHEDULING = {
    "chunked prefill": {"chunked_prefill_size": 64},
    "decodes mixed into chunks": {"chunked_prefill_size": 128, "enable_mixed_chunk": True},
    "pages of 128": {"page_size": 128, "mamba_track_interval": 128, "max_total_tokens": 4096},
    "lazy snapshots": {"mamba_radix_cache_strategy": "extra_buffer_lazy"},
    "no overlap": {"disable_overlap_schedule": True},
    "no prefix cache": {"disable_radix_cache": True},
}


@pytest.mark.parametrize("scheduling", SCHEDULING)
@pytest.mark.parametrize("model", FAMILIES)
def test_other_scheduling(tmp_path, model, scheduling):
    server = HybridServer(model, tmp_path, **SCHEDULING[scheduling])
    server.serve(TRAFFIC)
    server.serve({0: [("again", [*server.tokens("longer"), 1], 2)]})
    assert bool(server.cached()) == (scheduling != "no prefix cache")
    server.assert_plain_logits()


def test_a_retracted_request_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("sglang.srt.managers.scheduler.TEST_RETRACT", True)
    server = HybridServer("Kimi-Linear", tmp_path)
    server.serve({0: [(str(seed), prompt(60, seed), 14) for seed in range(3)]})
    assert any(request.retraction_count for request in server.requests.values())
    server.assert_plain_logits()


def test_states_of_16_bits(tmp_path):
    server = HybridServer("Qwen3.5", tmp_path, mamba_ssm_dtype="float16")
    assert server.runner.attn_backend.linear_attn_backend.state_pool.mamba_cache.temporal.dtype == torch.float16
    server.serve(TRAFFIC)
    server.assert_plain_logits(0.005)


@pytest.mark.parametrize("model", FAMILIES)
def test_decode_graphs_serve_other_batches_than_they_captured(tmp_path, model):
    server = HybridServer(model, tmp_path, cuda_graph_bs_decode=[2, 8])
    replays = capture(server.runner)
    server.serve(TRAFFIC)
    server.serve({0: [("after a replay", [*server.tokens("crosses"), 1], 2)]})
    assert {(1, 2), (2, 2), (4, 8)} <= set(replays) and server.cached()["after a replay"] == 64
    server.assert_plain_logits()


def test_a_prefill_graph_serves_any_batch_that_fits(tmp_path):
    server = HybridServer("Kimi-Linear", tmp_path)
    assert server.runner.attn_backend.linear_attn_backend.supports_prefill_graph_extend()
    tapes = capture_prefill(server.runner, bucket=320)
    server.serve(TRAFFIC)
    assert len(tapes) == 2 and server.cached()["longer"] == 128
    server.assert_plain_logits()


def linear_modules(server):
    modules = server.runner.model.modules()
    return [module for module in modules if isinstance(getattr(module, "attn", None), RadixLinearAttention)]


@pytest.mark.slow
def test_qwen_hands_over_slices_and_whole_projections_under_cuda(tmp_path, monkeypatch):
    """Its two projections are one up to 1024 tokens, and here have rows that are not aligned."""
    from sglang.srt.models import qwen3_5

    def project(module, hidden):
        qkvz, ba = module.in_proj_qkvz(hidden)[0], module.in_proj_ba(hidden)[0]
        if len(hidden) > 64:
            return qkvz, ba
        return torch.cat([qkvz, ba, ba[:, :2]], 1)[:, :-2].split([qkvz.shape[1], ba.shape[1]], 1)

    def forward(module, hidden, batch, usual=qwen3_5.Qwen3_5GatedDeltaNet.forward):
        with patch.multiple(qwen3_5, _is_cuda=True, _gdn_decode_fused_proj_conv=True, _GDN_FUSED_QKVZBA_RATIOS=[2]):
            return usual(module, hidden, batch)

    monkeypatch.setattr(qwen3_5.Qwen3_5GatedDeltaNet, "_forward_input_proj", project)
    monkeypatch.setattr(qwen3_5.Qwen3_5GatedDeltaNet, "forward", forward)
    with trilith.emulate("sm_90a"):
        server = HybridServer("Qwen3.5", tmp_path, dtype="float16")
        with no_compiling():
            server.serve({turn: [(str(turn), prompt(size, turn), 3)] for turn, size in enumerate((70, 5, 1))})
    server.assert_plain_logits(0.01)


@pytest.mark.parametrize("model", ["Kimi K3", "GLM"])
def test_the_norm_that_a_model_hands_over_under_cuda(tmp_path, model):
    server = HybridServer(model, tmp_path)
    for module in linear_modules(server):
        module.attn._k3_fused_decode_args = *[None] * 5, module.o_norm.weight.data, module.o_norm.eps
        module._kda_fused_decode_ready, module._kda_fused_decode_max_tokens = True, 8
    server.serve({0: TRAFFIC[0]})
    assert [module.attn._k3_onorm_consumed for module in linear_modules(server)] == [True, True]
    server.assert_plain_logits()

    with patch.object(kda, "decode_step", side_effect=kda.decode_step) as step:
        backend = server.runner.attn_backend.linear_attn_backend
        backend._warm_up = WarmUp(server.runner)
        with torch.no_grad():
            backend._warm_up._compile()
    assert {"norm_gate" in call.kwargs for call in step.call_args_list} == {True, False}


def test_the_last_product_of_a_gate_that_kimi_k3_hands_over_on_gfx950(tmp_path):
    server = HybridServer("Kimi K3", tmp_path)
    for module in linear_modules(server):
        module.attn._k3_hip_fused_decode_args = (module.f_b_proj.weight.view(2, 16, 16),)
        module._kda_hip_fused_decode_ready = True
    server.serve({0: TRAFFIC[0]})
    server.assert_plain_logits()


def as_at_a_break_in_a_graph(layer, batch, mixed_qkv, a, b):
    """There, and in a padded batch, SGLang brings the output's memory."""
    output = mixed_qkv.new_empty(1, len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
    batch.global_num_token_non_padded_cpu = len(mixed_qkv)
    _linear_attention_with_output_impl(mixed_qkv, a, b, output, layer, batch)
    return output


@pytest.mark.parametrize(
    "model", [pytest.param("Kimi-Linear", marks=pytest.mark.short), pytest.param("Qwen3.5", marks=pytest.mark.slow)]
)
def test_on_the_emulated_kernels_which_start_up_has_compiled(tmp_path, model):
    shared = prompt(70, 0)
    with trilith.emulate("sm_90a") as run:
        server = HybridServer(model, tmp_path, dtype="float16")
        with no_compiling():
            server.serve({0: [("first", shared, 4)], 1: [("short", prompt(2, 1), 2)]})
            with patch.object(RadixLinearAttention, "forward", as_at_a_break_in_a_graph):
                server.serve({0: [("next", shared[:65], 1)]})
    assert server.cached() == {"next": 64} and any("mma" in mnemonic for mnemonic in run.instructions)
    server.assert_plain_logits(0.01)


@pytest.mark.slow
def test_start_up_compiles_for_a_long_batch_too(tmp_path):
    with trilith.emulate("sm_90a"):
        server = HybridServer("Kimi-Linear", tmp_path, dtype="float16", max_total_tokens=4096, max_running_requests=9)
        with no_compiling(), patch.object(kda, "chunk_kda", side_effect=kda.chunk_kda) as chunk:
            server.serve({0: [(str(seed), prompt(260, seed), 1) for seed in range(8)]})
    assert chunk.call_args.kwargs["q"].shape[1] == 8 * 260
    server.assert_plain_logits(0.01)
