"""Rounds of DSpark on trilith's ops emit what the target would have emitted alone."""

import itertools
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hybrid_models import DRAFTS, VOCABULARY, save_draft
from hybrid_server import TRAFFIC, HybridServer, no_compiling
from plain_model import prompt
from recorded_graphs import capture
from sglang.kernels.ops.speculative.dspark.dspark_accept import AcceptGreedy
from sglang.kernels.ops.speculative.dspark.dspark_schedule import schedule_verify_lens_topk
from sglang.srt.models import dspark as heads
from sglang.srt.runtime_context import get_schedule
from sglang.srt.sampling.sampling_batch_info import SamplingFacts
from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockResult, DraftNoise, draft_noise_key
from sglang.srt.speculative.dspark_components.dspark_planner import DSparkScheduleConfig
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import make_draft_sampler_capture_hook

import trilith
from trilith import dspark, kda
from trilith._integrations.sglang.dspark import hooks
from trilith._integrations.sglang.dspark.worker import Worker

ONE_RANK = SimpleNamespace(sync=lambda site, tokens: tokens)


def plain_greedy(server, tokens, count):
    for _ in range(count):
        tokens = [*tokens, int(server.plain_logits(tokens)[-1].argmax())]
    return tokens[-count:]


def start(model, folder, traffic, **options):
    """Teaches the Markov head which token last followed each, so that some drafts are right and some are not."""
    server = HybridServer(model, folder, **save_draft(folder / "draft") | options)
    head, expected = server.scheduler.draft_worker.draft_model.markov_head, {}
    follows = torch.zeros(VOCABULARY, dtype=torch.long)
    for name, tokens, count, *_ in itertools.chain(*traffic.values()):
        expected[name] = plain_greedy(server, tokens, count)
        for previous, token in itertools.pairwise(expected[name]):
            follows[previous] = token
    head.markov_w1.weight.data.copy_(torch.eye(VOCABULARY))
    head.markov_w2.weight.data.copy_(20 * torch.eye(VOCABULARY)[follows].T)
    return server, expected


def serve_greedily(server, traffic, expected, tolerance=1e-4):
    server.serve(traffic)
    assert {name: server.output(name) for name in expected} == expected
    server.assert_plain_logits(tolerance)


def watch(name):
    return patch.object(dspark, name, side_effect=getattr(dspark, name))


@pytest.mark.parametrize("model", [pytest.param("Qwen3.5", marks=pytest.mark.short), "Kimi-Linear"])
def test_greedy_output_is_that_of_the_target_alone(tmp_path, model):
    server, expected = start(model, tmp_path, TRAFFIC)
    assert not get_schedule().disable_overlap_schedule
    with watch("draft") as draft, watch("verify") as verify:
        serve_greedily(server, TRAFFIC, expected)
    assert draft.call_count == verify.call_count > 0 and set(server.accepted) == set(range(DRAFTS + 1))

    server.serve({0: [("after a round", [*server.tokens("crosses"), 1], 2)]})
    assert server.cached().items() >= {"longer": 128, "after a round": 64}.items()
    server.assert_plain_logits()


@pytest.mark.parametrize("model", ["Kimi K3", "GLM", "Ling", "Qwen3"])
def test_the_other_models_verify_drafts(tmp_path, model):
    traffic = {0: TRAFFIC[0]}
    server, expected = start(model, tmp_path, traffic)
    serve_greedily(server, traffic, expected)
    assert max(server.accepted) > 0 and type(server.scheduler.draft_worker) is Worker


@pytest.mark.parametrize("mode", ["cap-accept", "compact"])
@pytest.mark.parametrize("model", ["Kimi-Linear", "Qwen3.5"])
def test_a_budget_cuts_the_drafts_but_not_the_output(tmp_path, monkeypatch, model, mode):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", mode)
    server, expected = start(model, tmp_path, TRAFFIC)
    planner = server.scheduler.draft_worker._verify_planner
    planner._is_verify_all, planner.resolve_verify_token_budget = False, lambda **_: 4
    with watch("allocate") as allocate:
        serve_greedily(server, TRAFFIC, expected)
    assert max(len(call.args[0]) for call in allocate.call_args_list) * DRAFTS > 4 and max(server.accepted) > 0


def test_graphs_of_the_draft_and_of_the_target(tmp_path):
    server, expected = start("Qwen3.5", tmp_path, TRAFFIC, cuda_graph_bs_decode=[2, 8])
    worker = server.scheduler.draft_worker
    verified = capture(server.runner)
    with patch.object(torch.cuda, "is_current_stream_capturing", lambda: False):
        sampler = worker._maybe_build_draft_sampler()
        worker.draft_model_runner.capture_tail_hooks.append(make_draft_sampler_capture_hook(sampler))
        worker._proposer.attach_draft_sampler(sampler)
        drafted = capture(worker.draft_model_runner)
    with watch("draft") as draft:
        serve_greedily(server, TRAFFIC, expected)
    assert drafted == verified and {(1, 2), (2, 2)} <= set(verified)
    assert not draft.called and max(server.accepted) > 0


def test_drafts_that_come_as_a_tree(tmp_path):
    """SGLang cannot draft a tree on a CPU, so a chain goes through the tables of one."""
    traffic = {0: TRAFFIC[0]}
    server, expected = start("Kimi-Linear", tmp_path, traffic)
    backend = server.runner.attn_backend.linear_attn_backend

    def plan_as_a_tree(batch, plan=backend.init_forward_metadata):
        plan(batch)
        children = torch.tensor([*range(1, DRAFTS + 1), -1]).repeat(batch.batch_size, 1)
        backend.forward_metadata.retrieve_next_token = children
        backend.forward_metadata.retrieve_next_sibling = torch.full_like(children, -1)

    backend.init_forward_metadata = plan_as_a_tree
    with patch.object(kda, "fused_recurrent_kda", side_effect=kda.fused_recurrent_kda) as recur:
        serve_greedily(server, traffic, expected)
    assert recur.call_args.kwargs["parents"][0, 1:].tolist() == list(range(DRAFTS))


def test_greedy_and_sampled_requests_share_a_batch(tmp_path):
    traffic = {0: [("greedy", prompt(9, 0), 12), ("filtered", prompt(9, 1), 30, {"temperature": 2.0, "top_k": 3})]}
    server, expected = start("Kimi-Linear", tmp_path, traffic)
    server.serve(traffic)
    assert server.output("greedy") == expected["greedy"]
    tokens = server.tokens("filtered")
    ranks = (
        server.plain_logits(tokens)[8:-1]
        .argsort(descending=True)
        .argsort()
        .gather(1, torch.tensor(tokens[9:])[:, None])
    )
    assert set(ranks.flatten().tolist()) == {0, 1, 2}


@pytest.mark.parametrize("greedy_draft", [False, True])
def test_sampled_rounds_emit_the_distribution_that_sglang_filters(greedy_draft):
    """SGLang measures `top_p` on the whole distribution. On what `top_k` leaves, it would keep one token fewer."""
    torch.manual_seed(0)
    requests, target = 4000, torch.tensor([0.3, 0.25, 0.2, 0.15, 0.1])
    head, temperatures = (
        heads.VanillaMarkov(vocab_size=5, markov_rank=4).requires_grad_(False),
        torch.full((requests,), 2.0),
    )
    anchors = torch.zeros(requests, dtype=torch.long)
    tokens, logits = hooks.draft(
        markov_head=head,
        base_logits=torch.zeros(requests, 2, 5),
        anchor_tokens=anchors,
        draft_hidden=None,
        step_temperatures=temperatures,
        noise=DraftNoise(draft_noise_key(0), torch.zeros(1, dtype=torch.long)),
        tp_sync=ONE_RANK,
        greedy_draft=greedy_draft,
    )
    info = SimpleNamespace(
        facts=SamplingFacts(need_top_k=True, need_top_p=True),
        temperatures=temperatures[:, None],
        top_ks=torch.full((requests,), 4, dtype=torch.int32),
        top_ps=torch.full((requests,), 0.58),
        min_ps=torch.zeros(requests),
    )
    limits = torch.arange(requests) % 3 + 1
    drafts, next_tokens, _ = hooks.accept(
        candidates=torch.cat([anchors[:, None], tokens], 1),
        target_logits=2 * target.log().repeat(3 * requests, 1),
        draft_block=DraftBlockResult(tokens, logits, temperatures == 0, temperatures, greedy_draft),
        sampling_info=info,
        cutoff_layout=SimpleNamespace(verify_lens=limits),
    )
    first = torch.where(drafts > 0, tokens[:, 0], next_tokens)
    assert (drafts < limits).all()
    torch.testing.assert_close(
        first.bincount(minlength=5) / requests, target * (target > 0.17) / 0.75, atol=0.03, rtol=0
    )


@pytest.mark.parametrize("kind", [heads.GatedMarkovHead, heads.RNNHead])
def test_heads_with_a_gate_or_a_state_draft_as_sglang_defines_them(kind):
    torch.manual_seed(0)
    head = kind(vocab_size=50, markov_rank=8, hidden_size=16).requires_grad_(False)
    base, hidden, previous = torch.randn(4, 3, 50), torch.randn(4, 3, 16), torch.arange(4)
    tokens, logits = hooks.draft(
        markov_head=head,
        base_logits=base,
        anchor_tokens=previous,
        draft_hidden=hidden,
        step_temperatures=torch.ones(4),
        noise=DraftNoise(draft_noise_key(0), torch.zeros(1, dtype=torch.long)),
        tp_sync=ONE_RANK,
    )
    state = head.init_state(hidden)
    for position in range(3):
        bias, state = head.step_bias(previous, hidden_states=hidden[:, position], state=state)
        torch.testing.assert_close(logits[:, position], base[:, position] + bias)
        previous = tokens[:, position]


def test_each_round_drafts_from_new_noise():
    head = heads.VanillaMarkov(vocab_size=50, markov_rank=8).requires_grad_(False)
    arguments = {
        "markov_head": head,
        "base_logits": torch.zeros(4, 3, 50),
        "anchor_tokens": torch.arange(4),
        "draft_hidden": None,
        "step_temperatures": torch.ones(4),
        "tp_sync": ONE_RANK,
    }
    noise, twin = (DraftNoise(draft_noise_key(0), torch.zeros(1, dtype=torch.long)) for _ in range(2))
    first, second, on_another_rank = (hooks.draft(noise=each, **arguments)[0] for each in (noise, noise, twin))
    assert torch.equal(first, on_another_rank) and not torch.equal(first, second)


@pytest.mark.parametrize("limits", [None, torch.tensor([4, 1, 2, 3, 4, 2])])
def test_a_graph_of_the_target_accepts_what_sglang_would(tmp_path, limits):
    logits = torch.randn(6 * 4, 5, generator=torch.Generator().manual_seed(0))
    candidates = logits.argmax(1).view(6, 4).roll(1, 1)
    candidates[[0, 3, 5], [2, 1, 3]] += 1
    arguments = {"candidates": candidates, "target_logits": logits, "cutoff_verify_lens": limits}
    expected = AcceptGreedy.execute(**arguments, verify_num_draft_tokens=4)
    HybridServer("Qwen3", tmp_path, **save_draft(tmp_path / "draft"))
    with watch("verify") as verify:
        found = AcceptGreedy.execute(**arguments, verify_num_draft_tokens=4)
    assert verify.called and [each.tolist() for each in found] == [each.tolist() for each in expected]


@pytest.mark.parametrize("budget", [0, 1, 17, 100])
def test_a_budget_is_shared_as_sglang_shares_it(budget):
    confidence = torch.rand(8, 5, generator=torch.Generator().manual_seed(0)) / 2 + 0.5
    confidence[0, 0], confidence[1, 2] = 1, 0
    expected = schedule_verify_lens_topk(confidence=confidence, budget=budget, cfg=DSparkScheduleConfig(gamma=5))
    torch.testing.assert_close(hooks.schedule(None, confidence=confidence, budget=budget), expected)


@pytest.mark.slow
def test_on_the_emulated_kernels_which_start_up_has_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "cap-accept")
    traffic = {0: [("first", prompt(5, 0), 9)], 2: [("second", prompt(3, 1), 5)]}
    with trilith.emulate("sm_90a"):
        server, expected = start("Qwen3.5", tmp_path, traffic, dtype="float16")
        planner = server.scheduler.draft_worker._verify_planner
        planner._is_verify_all, planner.resolve_verify_token_budget = False, lambda **_: 4
        with no_compiling():
            serve_greedily(server, traffic, expected, tolerance=0.01)
            server.serve({0: [("sampled", prompt(3, 2), 3, {"temperature": 1.0})]})
            server.serve({0: [("filtered", prompt(3, 3), 3, {"temperature": 1.0, "top_p": 0.9})]})
    assert max(server.accepted) > 0
