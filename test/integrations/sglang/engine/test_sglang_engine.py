"""The whole engine as a user starts it: with overlapped scheduling, in processes that each find the plugin."""

import pytest
import sglang
import torch
from hybrid_models import save
from hybrid_server import OPTIONS as HYBRID_OPTIONS
from plain_model import VOCABULARY, PlainModel, prompt
from server import OPTIONS


@pytest.mark.slow
def test_two_tensor_parallel_ranks_give_the_plain_log_probabilities(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")  # SGLang otherwise wants a NUMA node for each rank.
    model, shared = PlainModel(), prompt(70, 0)
    sampling = {"temperature": 0, "max_new_tokens": 12}
    with sglang.Engine(model_path=model.save(tmp_path), tp_size=2, **OPTIONS) as engine:
        for prompts, cached in ([shared, prompt(5, 1)], [0, 0]), ([shared[:50] + prompt(9, 2), shared[:65]], [48, 64]):
            replies = engine.generate(
                input_ids=prompts,
                sampling_params=sampling,
                return_logprob=True,
                token_ids_logprob=list(range(VOCABULARY)),
            )
            assert [reply["meta_info"]["cached_tokens"] for reply in replies] == cached
            for tokens, reply in zip(prompts, replies, strict=True):
                found = [[entry[0] for entry in row] for row in reply["meta_info"]["output_token_ids_logprobs"]]
                expected = model(tokens + reply["output_ids"])[len(tokens) - 1 : -1].log_softmax(-1)
                torch.testing.assert_close(torch.tensor(found), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_tensor_parallel_ranks_of_a_hybrid_model(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float32")
    (_, plain_logits), shared = save("Kimi-Linear", tmp_path), prompt(70, 0)
    with sglang.Engine(model_path=str(tmp_path), tp_size=2, **OPTIONS | HYBRID_OPTIONS) as engine:
        for tokens, cached in (shared, 0), (shared[:66] + prompt(9, 2), 64):
            reply = engine.generate(
                input_ids=tokens, sampling_params={"temperature": 0, "max_new_tokens": 6}, return_logprob=True
            )
            assert reply["meta_info"]["cached_tokens"] == cached
            found = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
            expected = plain_logits(tokens + reply["output_ids"])[len(tokens) - 1 : -1].log_softmax(-1).amax(-1)
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
