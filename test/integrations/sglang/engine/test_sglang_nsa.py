"""Whatever the scheduler does with a request, its logits are those of one pass over its whole sequence."""

from pathlib import Path

import pytest
import torch
from plain_model import PlainModel, prompt
from recorded_graphs import capture
from safetensors.torch import load_file
from server import Server

import trilith
from trilith._integrations.sglang.nsa.steps import Decode
from trilith._torch.accuracy import relative_error

EVERY_KIND = {"prompt", "gathered prefix", "paged prefix", "decode"}


def serve_traffic(server):
    """Returns the kinds of step that it took."""
    shared = prompt(96, 0)
    arrivals = {
        0: [("first", shared[:70], 14), ("short", prompt(3, 1), 7)],
        3: [("fork", shared[:45] + prompt(30, 2), 9), ("alone", prompt(41, 3), 2)],
        8: [("one past the prefix", shared[:65], 10)],
        12: [("longer", shared, 3), ("twin", shared, 5)],
        40: [("in freed pages", prompt(150, 4), 4)],
    }
    kinds = set()
    for turn in range(max(arrivals) + 1):
        for request in arrivals.get(turn, ()):
            server.submit(*request)
        if server.step():
            kinds.add(kind_of_step(server.runner.attn_backend))
    server.finish()
    wanted = {name: len(tokens) + new for requests in arrivals.values() for name, tokens, new in requests}
    assert {name: len(server.tokens(name)) for name in server.requests} == wanted
    return kinds


def kind_of_step(backend):
    step = (backend.attn_backend_list or [backend])[0].forward_metadata
    if isinstance(step, Decode):
        return "decode"
    return "paged prefix" if step.key_boundaries is None else "prompt" if step.key_slots is None else "gathered prefix"


def assert_plain_logits(server, model, tolerance=2e-5):
    for name, rows in server.logits.items():
        expected = model(server.tokens(name))
        assert len(rows) >= len(server.requests[name].output_ids)
        for position, logits in rows.items():
            assert relative_error(logits, expected[position]) <= tolerance, (name, position)


def poison(server):
    """No step may depend on a slot that its request has not written."""
    pool = server.runner.token_to_kv_pool
    for buffer in (*pool.k_buffer, *pool.v_buffer):
        buffer.fill_(torch.nan)


SCHEDULING = {
    "defaults": {},
    "four blocks a page": {"page_size": 32},
    "chunked prefill": {"chunked_prefill_size": 24},
    "decodes mixed into chunks": {"chunked_prefill_size": 24, "enable_mixed_chunk": True},
    "a pool that must evict": {"max_total_tokens": 192},
}


@pytest.mark.parametrize("scheduling", SCHEDULING)
def test_requests_join_share_prefixes_and_finish(tmp_path, monkeypatch, scheduling):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    model = PlainModel()
    server = Server(model.save(tmp_path), **SCHEDULING[scheduling])
    poison(server)
    kinds = serve_traffic(server)
    assert kinds == EVERY_KIND if scheduling == "defaults" else kinds >= EVERY_KIND - {"paged prefix"}
    assert server.requests["fork"].cached_tokens >= 32
    assert_plain_logits(server, model)


def test_a_retracted_request_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("sglang.srt.managers.scheduler.TEST_RETRACT", True)  # as if the pool were often full
    model = PlainModel()
    server = Server(model.save(tmp_path))
    for number in range(3):
        server.submit(str(number), prompt(36, number), 14)
    server.finish()
    assert any(request.retraction_count for request in server.requests.values())
    assert_plain_logits(server, model)


@pytest.mark.parametrize("changes", [{"tied": True}, {"window_size": None, "num_kv_heads": None, "qkv_bias": False}])
def test_other_configs(tmp_path, changes):
    model = PlainModel(**changes)
    server = Server(model.save(tmp_path))
    serve_traffic(server)
    assert_plain_logits(server, model)


def test_a_checkpoint_that_fla_saved_gives_its_logits():
    """FLA 0.6.0 drew the weights and ran its model, with `naive_nsa`, and PyTorch in place of its other kernels."""
    folder = Path(__file__).parent / "fla"
    server, run = Server(str(folder / "checkpoint")), load_file(folder / "run.safetensors")
    for length in range(1, len(run["tokens"]) + 1, 3):
        server.submit(str(length), run["tokens"][:length].tolist(), 1)
        server.finish()
        assert relative_error(server.logits[str(length)][length - 1], run["logits"][length - 1]) <= 2e-5


@pytest.mark.short
def test_dense_layers_keep_a_backend_of_sglang(tmp_path):
    model = PlainModel(layers=3, dense_layers=[1])
    server = Server(model.save(tmp_path), attention_backend="trilith", page_size=16)
    assert type(server.runner.attn_backend.attn_backend_list[1]).__name__ == "TorchNativeAttnBackend"
    serve_traffic(server)
    assert_plain_logits(server, model)


def test_a_model_without_nsa_gets_that_backend_alone(tmp_path):
    server = Server(PlainModel(dense_layers=[0, 1]).save(tmp_path), attention_backend="trilith")
    assert type(server.runner.attn_backend).__name__ == "TorchNativeAttnBackend"


def test_decode_graphs_serve_other_batches_than_they_captured(tmp_path):
    model = PlainModel()
    server = Server(model.save(tmp_path), cuda_graph_bs_decode=[2, 8])
    poison(server)
    replays = capture(server.runner)
    serve_traffic(server)
    assert {(1, 2), (2, 2), (3, 8)} <= set(replays)
    assert_plain_logits(server, model)


@pytest.mark.slow
def test_on_the_emulated_kernels(tmp_path):
    model = PlainModel(layers=1, num_heads=16, num_kv_heads=1, block_size=16)
    server, shared, kinds = Server(model.save(tmp_path), dtype="float16"), prompt(95, 0), set()
    poison(server)
    arrivals = [("first", shared, 3), ("one past the prefix", shared[:81], 2), ("fork", shared[:80] + prompt(5, 1), 2)]
    with trilith.emulate("sm_90a") as run:
        for request in [*arrivals, None, None]:
            if request:
                server.submit(*request)
            assert server.step()
            kinds.add(kind_of_step(server.runner.attn_backend))
    assert kinds == EVERY_KIND and any("mma" in mnemonic for mnemonic in run.instructions)
    assert_plain_logits(server, model, tolerance=0.005)
